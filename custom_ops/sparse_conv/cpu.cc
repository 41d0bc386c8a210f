// Small matrix products fed by row pointers, so that no pair's features are ever gathered into a matrix.
#include <algorithm>

#include "core/cpu/register_tile.h"
#include "sparse_conv/sparse_conv.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace sparse_conv;

// The channels as blocks that do not mix. Depthwise channels form one block, multiplied element by element.
template <class T>
struct Blocks {
  Blocks(int64_t in_channels, int64_t out_channels, int64_t groups)
      : depthwise(groups > 1 && groups == in_channels && groups == out_channels),
        count(depthwise ? 1 : groups),
        depth(in_channels / groups),
        width(out_channels / count),
        vectors(ceil_div(width, kLanes<T>)) {}

  bool depthwise;
  int64_t count, depth, width, vectors;
};

// A product reads its features one number at a time and many times over, so half types are widened first.
template <class S>
struct Widened {
  Widened(const S* from, int64_t size) {
    if constexpr (std::is_same_v<S, Wide<S>>) {
      data = from;
    } else {
      copy = Buffer<float>(size);
      data = copy.data();
      parallel_blocks(size, kTaskElements, [=, to = copy.data()](int64_t begin, int64_t end) {
        for_vectors<float>(
            end - begin, [&](int64_t at, auto n) { store(to + begin + at, load(from + begin + at, n), n); });
      });
    }
  }

  Buffer<Wide<S>> copy;
  const Wide<S>* data;
};

// One application of a map: the convolution itself or, with the weight transposed, its input's gradient.
template <class S>
class Product {
  using T = Wide<S>;

 public:
  Product(const Problem<S>& p, bool transposed, bool mirrored)
      : in_channels_(transposed ? p.out_channels : p.in_channels),
        out_channels_(transposed ? p.in_channels : p.out_channels),
        blocks_(in_channels_, out_channels_, p.groups),
        tap_size_(blocks_.count * blocks_.depth * blocks_.vectors),
        packed_(p.map.taps * tap_size_) {
    // Each strip of each block's matrix becomes contiguous, and whole vectors wide.
    const bool swap = transposed && !blocks_.depthwise;
    parallel_blocks(p.map.taps, rows_per_task(tap_size_ * kLanes<T>), [&](int64_t begin, int64_t end) {
      for (int64_t tap = begin; tap < end; ++tap) {
        const S* weight =
            p.weight + (mirrored ? p.map.taps - 1 - tap : tap) * (p.in_channels / p.groups) * p.out_channels;
        Vec<T>* to = &packed_[tap * tap_size_];
        for (int64_t block = 0; block < blocks_.count; ++block, weight += p.out_channels / p.groups) {
          for_strips<T, kMaxVectors>(blocks_.width, [&](auto strip) {
            for (int64_t i = 0; i < blocks_.depth; ++i) {
              strip.each([&](int, int64_t column, auto n) {
                *to = swap ? Vec<T>{} : load(weight + i * p.out_channels + column, n);
                for (int lane = 0; swap && lane < lesser(kLanes<T>, blocks_.width - column); ++lane) {
                  (*to)[lane] = widen(weight[(column + lane) * p.out_channels + i]);
                }
                ++to;
              });
            }
          });
        }
      }
    });
  }

  void apply(const Map& map, const S* stored, const S* bias, S* out, Epilogue<T> epilogue = {}) const {
    const Widened<S> features(stored, map.sources * in_channels_);
    const T* const x = features.data;
    const int64_t row_vectors = blocks_.count * blocks_.vectors;
    const auto start = Buffer<Vec<T>>::zeros(row_vectors);
    if (bias)
      for_row(start.data(), [&](Vec<T>& sum, int64_t column, auto n) { sum = load(bias + column, n); });
    parallel_for(map.tiles(), [&](int64_t tile) {
      const Buffer<Vec<T>> buffer(kTile * row_vectors);
      Vec<T>* const sums = buffer.data();
      const int64_t slots = map.slots(tile);
      const int64_t* starts = map.starts + tile * map.taps;
      for (int64_t v = 0; v < row_vectors; ++v) {
        const Vec<T> initial = start[v];
        for (int64_t slot = 0; slot < slots; ++slot) sums[slot * row_vectors + v] = initial;
      }
      for (int64_t tap = 0; tap < map.taps; ++tap) {
        if (starts[tap] == starts[tap + 1]) continue;
        add_tap(map.pairs + starts[tap], starts[tap + 1] - starts[tap], map.pairs + map.size(), x,
                &packed_[tap * tap_size_], sums);
      }
      const bool whole_lines = blocks_.width * sizeof(S) % kCacheLine == 0;
      const Writer writer(whole_lines ? map.targets * out_channels_ * sizeof(S) : 0);
      for (int64_t slot = 0; slot < slots; ++slot) {
        S* row = out + map.order[tile * kTile + slot] * out_channels_;
        for_row(sums + slot * row_vectors, [&](Vec<T>& sum, int64_t column, auto n) PADDLE_EXT_LAMBDA {
          writer(row + column, epilogue.lines ? finish(epilogue, sum, column, n) : sum, n);
        });
      }
    });
  }

 private:
  template <class Count>
  PADDLE_EXT_INLINE Vec<T> finish(const Epilogue<T>& epilogue, Vec<T> sum, int64_t column, Count n) const {
    S rounded[kLanes<T>];
    store(rounded, sum);
    const auto line = [&](int part) { return load(epilogue.lines + part * out_channels_ + column, n); };
    const Vec<T> value = fma(load(rounded) - line(0), line(1), line(2));
    if (!epilogue.rectifies) return value;
    return value <= 0 ? Vec<T>{} : value;  // NaN passes.
  }

  // Calls body(vector, output channel, count) along a row of sums.
  template <class Body>
  PADDLE_EXT_INLINE void for_row(Vec<T>* sums, const Body& body) const {
    const int64_t width = blocks_.width;
    for (int64_t first = 0, end = out_channels_; first < end; first += width) {
      for_vectors<T>(width, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA { body(*sums++, first + at, n); });
    }
  }

  void add_tap(const Pair* pairs, int64_t count, const Pair* end_of_map, const T* x, const Vec<T>* matrix,
               Vec<T>* sums) const {
    if (blocks_.depthwise) {
      for (const Pair* pair = pairs; pair < pairs + count; ++pair) {
        const T* row = x + pair->source * in_channels_;
        const Vec<T>* weight = matrix;
        for_row(sums + pair->slot * blocks_.vectors,
                [&](Vec<T>& sum, int64_t column, auto n)
                    PADDLE_EXT_LAMBDA { sum = fma(load(row + column, n), *weight++, sum); });
      }
      return;
    }
    for (int64_t block = 0; block < blocks_.count; ++block) {
      for_strips<T, kMaxVectors>(blocks_.width, [&](auto strip) {
        constexpr int kVectors = decltype(strip)::kVectors;
        const Pair* end_of_prefetch = strip.first == 0 ? end_of_map : pairs;
        add_strip<kVectors>(pairs, count, end_of_prefetch, x + block * blocks_.depth, matrix, sums);
        matrix += blocks_.depth * kVectors;
        sums += kVectors;
      });
    }
  }

  template <int kVectors>
  [[gnu::noinline]] void add_strip(const Pair* pairs, int64_t count, const Pair* end_of_prefetch, const T* x,
                                   const Vec<T>* matrix, Vec<T>* sums) const {
    constexpr int kRows = kRowsFor<kVectors>;
    const int64_t in_channels = in_channels_, depth = blocks_.depth,
                  row_vectors = blocks_.count * blocks_.vectors;
    // Narrow rows take less time, so they are prefetched further ahead.
    const int64_t ahead = greater(kRows, lesser(64, 1024 / depth));
    for_row_tiles<kRows>(count, [&](int64_t first, auto rows) PADDLE_EXT_LAMBDA {
      const Pair* tile = pairs + first;
      if (end_of_prefetch - tile >= ahead + rows()) {
        for (int64_t at = 0; at < depth; at += kCacheLine / sizeof(T)) {
          PADDLE_EXT_UNROLL
          for (int r = 0; r < decltype(rows)::value; ++r)
            prefetch(x, tile[ahead + r].source * in_channels + at);
        }
      }
      multiply_add<rows(), kVectors, T>([&](int r) { return x + tile[r].source * in_channels; }, 1, matrix,
                                        depth, [&](int r) { return sums + tile[r].slot * row_vectors; });
    });
  }

  const int64_t in_channels_, out_channels_;
  const Blocks<T> blocks_;
  const int64_t tap_size_;
  const Buffer<Vec<T>> packed_;
};

// One tap's weight gradient over some pairs: the sum of the outer products of x's rows and the gradient's.
template <class S>
class OuterProducts {
  using T = Wide<S>;

 public:
  explicit OuterProducts(const Problem<S>& p)
      : blocks_(p.in_channels, p.out_channels, p.groups),
        in_channels_(p.in_channels),
        out_channels_(p.out_channels),
        // An odd number of vectors, so that a column of the batch does not fall into a few cache sets.
        x_stride_((ceil_div(blocks_.depth, kLanes<T>) | 1) * kLanes<T>),
        sums_(Buffer<Vec<T>>::zeros(blocks_.count * blocks_.depth * blocks_.vectors)),
        x_(kBatch * x_stride_),
        grad_(kBatch * kMaxVectors) {}

  void add(const S* x_row, const S* grad_row) {
    prefetch(x_row, 0, in_channels_);
    prefetch(grad_row, 0, out_channels_);
    x_rows_[count_] = x_row;
    grad_rows_[count_] = grad_row;
    if (++count_ == kBatch) flush();
  }

  // `to` is [in_channels / groups, out_channels].
  void write(T* to) {
    flush();
    const Vec<T>* sums = sums_.data();
    for (int64_t block = 0; block < blocks_.count; ++block) {
      for (int64_t i = 0; i < blocks_.depth; ++i) {
        T* row = to + i * out_channels_ + block * blocks_.width;
        for_vectors<T>(blocks_.width, [&](int64_t at, auto n) { store(row + at, *sums++, n); });
      }
    }
  }

 private:
  static constexpr int64_t kBatch = 48;

  void flush() {
    for (int64_t i = 0; blocks_.depthwise && i < count_; ++i) {
      Vec<T>* sum = sums_.data();
      for_vectors<T>(blocks_.width,
                     [&, x = x_rows_[i], grad = grad_rows_[i]](int64_t at, auto n) PADDLE_EXT_LAMBDA {
                       *sum = fma(load(x + at, n), load(grad + at, n), *sum);
                       ++sum;
                     });
    }
    for (int64_t block = 0; !blocks_.depthwise && block < blocks_.count; ++block) {
      const int64_t depth = blocks_.depth;
      for (int64_t i = 0, count = count_; i < count; ++i) {
        for_vectors<T>(depth, [to = &x_[i * x_stride_], from = x_rows_[i] + block * depth](int64_t at, auto n)
                                  PADDLE_EXT_LAMBDA { store(to + at, load(from + at, n)); });
      }
      for_strips<T, kMaxVectors>(blocks_.width, [&](auto strip) { add_strip(block, strip); });
    }
    count_ = 0;
  }

  template <class Strip>
  [[gnu::noinline]] void add_strip(int64_t block, const Strip strip) const {
    constexpr int kVectors = Strip::kVectors;
    const int64_t count = count_, stride = x_stride_, vectors = blocks_.vectors,
                  first_column = block * blocks_.width;
    const T* x = x_.data();
    Vec<T>* grad = grad_.data();
    Vec<T>* sums = &sums_[block * blocks_.depth * vectors + strip.first / kLanes<T>];
    for (int64_t i = 0; i < count; ++i) {
      strip.each([&, row = grad_rows_[i] + first_column](int v, int64_t column, auto n)
                     PADDLE_EXT_LAMBDA { grad[i * kVectors + v] = load(row + column, n); });
    }
    for_row_tiles<kRowsFor<kVectors>>(blocks_.depth, [&](int64_t first, auto rows) PADDLE_EXT_LAMBDA {
      multiply_add<rows(), kVectors, T>([&](int r) { return x + first + r; }, stride, grad, count,
                                        [&](int r) { return sums + (first + r) * vectors; });
    });
  }

  const Blocks<T> blocks_;
  const int64_t in_channels_, out_channels_, x_stride_;
  const Buffer<Vec<T>> sums_;
  const Buffer<T> x_;
  const Buffer<Vec<T>> grad_;
  const S *x_rows_[kBatch], *grad_rows_[kBatch];
  int64_t count_ = 0;
};

template <class S>
void weight_gradient(const Problem<S>& p, const S* out_grad, S* weight_grad) {
  const Map& map = p.map;
  const int64_t tap_size = p.in_channels / p.groups * p.out_channels, size = map.taps * tap_size;
  // Parts are small enough for their rows to stay in cache across the taps, and their sums take at most 64
  // MB.
  const int64_t parts = greater(1, std::min({map.tiles() / 8, int64_t{64}, (int64_t{1} << 23) / size}));
  const Buffer<Wide<S>> partials(parts * size);
  parallel_for(parts * map.taps, [&](int64_t task) {
    const int64_t part = task / map.taps, tap = task % map.taps;
    const bool transposed = p.kind == Kind::kTransposed;
    OuterProducts<S> products(p);
    for (int64_t tile = map.tiles() * part / parts; tile < map.tiles() * (part + 1) / parts; ++tile) {
      for (int64_t i = map.starts[tile * map.taps + tap]; i < map.starts[tile * map.taps + tap + 1]; ++i) {
        const int64_t source = map.pairs[i].source, target = map.order[tile * kTile + map.pairs[i].slot];
        products.add(p.x + (transposed ? target : source) * p.in_channels,
                     out_grad + (transposed ? source : target) * p.out_channels);
      }
    }
    products.write(&partials[task * tap_size]);
  });
  sum_partials(partials.data(), parts, size, weight_grad);
}

template <class S>
void sum_rows(const S* matrix, int64_t rows, int64_t width, S* sums) {
  using T = Wide<S>;
  constexpr int64_t kRun = 1024;
  const Buffer<T> partials(ceil_div(rows, kRun) * width);
  parallel_blocks(rows, kRun, [&](int64_t begin, int64_t end) {
    for_strips<T, 4>(width, [&](auto strip) {
      Vec<T> sum[decltype(strip)::kVectors] = {};
      for (int64_t row = begin; row < end; ++row) {
        strip.each([&](int v, int64_t column, auto n)
                       PADDLE_EXT_LAMBDA { sum[v] += load(matrix + row * width + column, n); });
      }
      strip.each([&](int v, int64_t column, auto n)
                     PADDLE_EXT_LAMBDA { store(&partials[begin / kRun * width + column], sum[v], n); });
    });
  });
  sum_partials(partials.data(), ceil_div(rows, kRun), width, sums);
}

}  // namespace

template <class S>
void kernel(Target, const sparse_conv::Forward<S>& args) {
  const Problem<S>& p = args.problem;
  const Product<S> product(p, /*transposed=*/false, /*mirrored=*/false);
  if (p.kind == Kind::kTransposed)
    return product.apply(Reversed(p.map).map, p.x, args.bias, args.out, args.epilogue);
  product.apply(p.map, p.x, args.bias, args.out, args.epilogue);
}

template <class S>
void kernel(Target, const sparse_conv::Backward<S>& args) {
  const Problem<S>& p = args.problem;
  if (args.bias_grad) sum_rows(args.out_grad, p.out_rows(), p.out_channels, args.bias_grad);
  if (args.weight_grad) weight_gradient(p, args.out_grad, args.weight_grad);
  if (!args.x_grad) return;
  const Product<S> product(p, /*transposed=*/true, /*mirrored=*/p.kind == Kind::kSubmanifold);
  if (p.kind == Kind::kRegular)
    return product.apply(Reversed(p.map).map, args.out_grad, nullptr, args.x_grad);
  product.apply(p.map, args.out_grad, nullptr, args.x_grad);
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_conv::Forward);
PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_conv::Backward);
