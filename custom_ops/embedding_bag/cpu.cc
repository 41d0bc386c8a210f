// The CPU kernels that walk the bags: the lookup, and the gradient of the per-sample weights.
// Both wait on memory, so they prefetch rows well ahead and keep their sums in registers.
#include <algorithm>
#include <utility>

#include "core/cpu/kernel.h"
#include "embedding_bag/by_row.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace embedding_bag;

constexpr int kSumVectors = kLanes<float> == 8 ? 16 : 8;

// Reads a table's rows as wide vectors.
template <class S>
struct RowReader {
  static constexpr int kBits = 8 * sizeof(S);

  explicit RowReader(const Table<S>& table)
      : data(table.data),
        stride(table.dim),
        in_one_line(uintptr_t(data) % kCacheLine == 0 && kCacheLine % greater(1, stride * sizeof(S)) == 0) {}

  PADDLE_EXT_INLINE auto row(int64_t id, int64_t first = 0) const {
    return [from = data + first + id * stride](int64_t column, auto n)
               PADDLE_EXT_LAMBDA { return load(from + column, n); };
  }

  template <class Strip>
  PADDLE_EXT_INLINE void prefetch_strip(int64_t id, const Strip& strip) const {
    constexpr int kMostBytes = Strip::kVectors * kLanes<Wide<S>> * sizeof(S);
    const uintptr_t from = uintptr_t(data) + (uintptr_t(id) * stride + strip.first) * sizeof(S);
    if (kMostBytes <= kCacheLine && in_one_line) return prefetch_far(from);
    prefetch_lines<kMostBytes>(from, strip.width() * sizeof(S));
  }

  const S* data;
  int64_t stride;
  bool in_one_line;  // No row crosses a cache line, so one request fetches it.
};

template <int kCodeBits>
struct RowReader<Codes<kCodeBits>> {
  static constexpr int kBits = kCodeBits;

  explicit RowReader(const Table<Codes<kBits>>& table)
      : data(reinterpret_cast<const uint8_t*>(table.data)), stride(quantized_row_bytes(table.dim, kBits)) {}

  PADDLE_EXT_INLINE auto row(int64_t id, int64_t first = 0) const {
    const uint8_t* from = data + id * stride;
    float scale_and_offset[2];
    memcpy(scale_and_offset, from + stride - sizeof scale_and_offset, sizeof scale_and_offset);
    return [from = from + first * kBits / 8, scale = splat(scale_and_offset[0]),
            offset = splat(scale_and_offset[1])](int64_t column, auto n) PADDLE_EXT_LAMBDA {
      return fma(load_codes<kBits>(from + uint64_t(column) * kBits / 8, n), scale, offset);
    };
  }

  template <class Strip>
  PADDLE_EXT_INLINE void prefetch_strip(int64_t id, const Strip& strip) const {
    const uintptr_t from = uintptr_t(data) + uintptr_t(id) * stride;
    // Taken as the rest of the row, so that the last line asked for is that of the scale.
    const int64_t skipped = strip.first * kBits / 8;
    prefetch_lines<Strip::kVectors * kLanes<float> * kBits / 8>(from + skipped, stride - skipped);
  }

  const uint8_t* data;
  int64_t stride;
};

// A task: some consecutive bags of one feature, with their ids checked and their padding left out.
template <class S>
class BagRun {
 public:
  BagRun(const Problem<S>& p, int64_t index, int64_t first_sample, int64_t samples)
      : feature(p.features[index]),
        reader(feature),
        first_bag(index * p.bags.batch + first_sample),
        count(samples),
        first_output(first_sample * p.width + feature.column),
        ahead(std::clamp(kBytesAhead / greater(1, reader.stride * sizeof(S)), kFewestAhead, kMostAhead)),
        ids(p.bags.ids),
        starts(p.bags.offsets + first_bag) {
    if (feature.padding != kNoPadding) drop_padding();
    // The first rows are on their way while the ids are checked.
    for (int64_t i = starts[0]; i < lesser(starts[0] + ahead, starts[count]); ++i) prefetch_row(ids[i]);
    int64_t signs = 0;
    for (int64_t i = starts[0], end = starts[count], last = feature.rows - 1; i < end; ++i)
      signs |= ids[i] | (uint64_t(last) - ids[i]);
    if (signs < 0) check_ids(p.bags, index, feature, feature.rows, feature.table);
  }

  // Among all of the call's ids.
  PADDLE_EXT_INLINE int64_t position(int64_t i) const { return positions ? positions[i] : i; }

  // The first i in [begin, end) that is at that position or later, or else `end`.
  PADDLE_EXT_INLINE int64_t first_from(int64_t place, int64_t begin, int64_t end) const {
    if (begin == end || position(end - 1) < place) return end;
    return positions ? std::lower_bound(positions + begin, positions + end, place) - positions : place;
  }

  PADDLE_EXT_INLINE void prefetch_row(int64_t id) const {
    prefetch_far(reader.data, uint64_t(id) * reader.stride, reader.stride);  // The id may not be checked yet.
  }

  // Each row may be on another page. Further ahead, short rows were measured to come more slowly.
  static constexpr int64_t kFewestAhead = 4, kMostAhead = 32, kBytesAhead = 16384;
  const Feature<S> feature;
  const RowReader<S> reader;
  const int64_t first_bag, count, first_output, ahead;
  const int64_t *ids, *starts, *positions = nullptr;  // Bag b holds ids[starts[b], starts[b + 1]).

 private:
  void drop_padding() {
    const int64_t size = starts[count] - starts[0], padding = feature.padding;
    scratch_ = Buffer<int64_t>(2 * size + count + 1);
    int64_t *kept_ids = scratch_.data(), *kept_positions = kept_ids + size,
            *kept_starts = kept_positions + size;
    int64_t kept = kept_starts[0] = 0;
    for (int64_t b = 0; b < count; ++b) {
      const int64_t begin = starts[b], length = starts[b + 1] - begin;
      const int64_t* __restrict const bag = ids + begin;
      // Padding usually comes last, and then these loops are vectorised and do all the work.
      int64_t real = 0, early_padding = 0;
      for (int64_t i = 0; i < length; ++i) real += bag[i] != padding;
      for (int64_t i = 0; i < real; ++i) {
        kept_ids[kept + i] = bag[i];
        kept_positions[kept + i] = begin + i;
        early_padding += bag[i] == padding;
      }
      for (int64_t i = 0, next = kept; early_padding && i < length; ++i) {
        kept_ids[next] = bag[i];
        kept_positions[next] = begin + i;
        next += bag[i] != padding;  // The next id overwrites padding, which saves a branch.
      }
      kept += real;
      kept_starts[b + 1] = kept;
    }
    ids = kept_ids;
    positions = kept_positions;
    starts = kept_starts;
  }

  Buffer<int64_t> scratch_;
};

template <class S, class Body>
void for_bag_runs(const Problem<S>& p, const Body& body) {
  const Bags& bags = p.bags;
  const int64_t elements = (bags.size + bags.count()) * greater(64, p.width / bags.features);
  // Each task starts with a wait for memory, so they are as long as the threads allow. A bag's bits do not
  // depend on its task.
  const int64_t threads = std::clamp<int64_t>(elements / (2 * kTaskElements), 1, num_threads());
  const int64_t tasks = round_up(greater(1, elements / (8 * kTaskElements)), threads);
  const int64_t grain = greater(1, ceil_div(bags.count(), tasks));
  const int64_t runs = ceil_div(bags.batch, grain);
  // With few bags, a task takes several features.
  const int64_t runs_per_task = greater(1, grain / greater(1, bags.batch));
  parallel_blocks(runs * bags.features, runs_per_task, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      const int64_t first = run % runs * grain;
      body(BagRun<S>(p, run / runs, first, lesser(grain, bags.batch - first)));
    }
  });
}

template <class S>
PADDLE_EXT_INLINE Wide<S> divisor_in(const Problem<S>& p, const BagRun<S>& run, int64_t b) {
  if (p.weights) return divisor<Wide<S>>(run.feature, p.bags, p.weights, run.first_bag + b);
  return divisor_of(run.feature.mode, run.starts[b + 1] - run.starts[b]);
}

template <class V>
PADDLE_EXT_INLINE V divided(V sum, Lane<V> by) {
  return by == 1 ? sum : by == 0 ? V{} : sum / by;
}

// Adds kRows rows from i on to `sums`, in order, and calls take(column, n, sum). It asks for later rows'
// lines at the pace that it reads.
template <int kRows, class S, class Take>
PADDLE_EXT_INLINE void add_rows(const BagRun<S>& run, const Wide<S>* weights, int64_t i, const Wide<S>* sums,
                                const Take& take) {
  using T = Wide<S>;
  const RowReader<S> reader = run.reader;
  const int64_t last = run.starts[run.count] - 1, bytes = reader.stride * sizeof(S);
  int64_t ids[kRows];
  uintptr_t later[kRows];
  Vec<T> factors[kRows];
  PADDLE_EXT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    ids[r] = run.ids[i + r];
    later[r] = uintptr_t(reader.data) + run.ids[lesser(i + r + run.ahead, last)] * bytes;
    factors[r] = splat<T>(weights ? weights[run.position(i + r)] : 1);
    prefetch_far(later[r] + bytes - 1);
  }
  for_lanes<T>(run.feature.dim, [&](int64_t column, auto n, int part) PADDLE_EXT_LAMBDA {
    Vec<T> sum = load(sums + column);
    PADDLE_EXT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (part * kLanes<T> * reader.kBits % (8 * kCacheLine) == 0)
        prefetch_far(later[r] + column * reader.kBits / 8);
      sum = fma(factors[r], reader.row(ids[r])(column, n), sum);
    }
    take(column, n, sum);
  });
}

// For bags of any length and width. Their rows are read once, a few at a time, and the last few are added
// on the way to the output.
template <class S>
[[gnu::noinline]] void sum_in_memory(const Forward<S>& args, const BagRun<S>& run, int64_t first_bag,
                                     int64_t end_bag) {
  using T = Wide<S>;
  constexpr int kRowsAtOnce = 4;
  const int64_t dim = run.feature.dim, size = round_up(dim, kLanes<T>);
  const Buffer<T> scratch = Buffer<T>::zeros(3 * size);
  T *const zeros = scratch.data(), *const sums = zeros + size, *const totals = sums + size;
  const T* const weights = args.problem.weights;
  const auto keep = [=](int64_t column, auto, Vec<T> sum) PADDLE_EXT_LAMBDA { store(sums + column, sum); };
  for (int64_t b = first_bag; b < end_bag; ++b) {
    const int64_t end = run.starts[b + 1];
    const T *so_far = zeros, *earlier_runs = zeros;
    int64_t i = run.starts[b];
    for (int64_t run_end = args.problem.bags.offsets[run.first_bag + b] + kRun;; run_end += kRun) {
      const int64_t stop = run.first_from(run_end, i, end);
      for (; i + kRowsAtOnce < stop; i += kRowsAtOnce)
        add_rows<kRowsAtOnce>(run, weights, i, std::exchange(so_far, sums), keep);
      if (stop == end) break;
      for (; i < stop; ++i) add_rows<1>(run, weights, i, std::exchange(so_far, sums), keep);
      for (int64_t at = 0; at < size; at += kLanes<T>)
        store(totals + at, load(earlier_runs + at) + load(so_far + at));
      so_far = zeros;
      earlier_runs = totals;
    }
    auto* const out = args.out + run.first_output + b * args.problem.width;
    if (i == end) {
      std::fill_n(out, dim, Value<S>{});
      continue;
    }
    const T by = divisor_in(args.problem, run, b);
    with_constant<kRowsAtOnce>(end - i, [&](auto rows) PADDLE_EXT_LAMBDA {
      add_rows<rows>(run, weights, i, so_far, [=](int64_t column, auto n, Vec<T> sum) PADDLE_EXT_LAMBDA {
        store(out + column, divided(load(earlier_runs + column) + sum, by), n);
      });
    });
  }
}

// Sums bags whose rows fit in one strip of registers. A bag of more than one run takes the general path.
// kNear is for rows of whole cache lines, and prefetches them into the first cache.
template <bool kWeighted, bool kNear, class S, class Strip>
[[gnu::noinline]] void sum_in_registers(const Forward<S>& args, const BagRun<S>& run, const Strip given) {
  using T = Wide<S>;
  const Strip strip{0, given.last};  // The compiler then knows every column's offset.
  const RowReader<S> reader = run.reader;
  const int64_t *const ids = run.ids, *const starts = run.starts,
                       *const offsets = args.problem.bags.offsets + run.first_bag;
  const int64_t width = args.problem.width, ahead = run.ahead, last = starts[run.count] - 1;
  const bool divides = run.feature.divides();
  auto* out = args.out + run.first_output;
  for (int64_t b = 0, count = run.count; b < count; ++b, out += width) {
    if (offsets[b + 1] - offsets[b] > kRun) {
      sum_in_memory(args, run, b, b + 1);
      continue;
    }
    if (!kNear)
      prefetch_lines<Strip::kVectors * kLanes<T> * sizeof *out>(uintptr_t(out) + 8 * width * sizeof *out, 1);
    Vec<T> sum[Strip::kVectors] = {};
    for (int64_t i = starts[b], end = starts[b + 1]; i < end; ++i) {
      const int64_t later = ids[lesser(i + ahead, last)];
      if constexpr (kNear) {
        PADDLE_EXT_UNROLL
        for (int at = 0; at < Strip::kVectors * kVectorBytes; at += kCacheLine)
          prefetch(uintptr_t(reader.data + later * reader.stride) + at);
      } else {
        reader.prefetch_strip(later, strip);
      }
      const auto row = reader.row(ids[i]);
      const Vec<T> weight = splat<T>(kWeighted ? args.problem.weights[run.position(i)] : 1);
      strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
        sum[v] = kWeighted ? fma(weight, row(column, n), sum[v]) : sum[v] + row(column, n);
      });
    }
    if (kWeighted)  // As a sum of runs, it is never -0.
      strip.each([&](int v, int64_t, auto) PADDLE_EXT_LAMBDA { sum[v] += 0; });
    if (divides) {
      const T by = divisor_in(args.problem, run, b);
      strip.each([&](int v, int64_t, auto) PADDLE_EXT_LAMBDA { sum[v] = divided(sum[v], by); });
    }
    strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA { store(out + column, sum[v], n); });
  }
}

template <class S>
void sum_bags(const Forward<S>& args, const BagRun<S>& run) {
  using T = Wide<S>;
  if (run.feature.dim > kSumVectors * kLanes<T>) return sum_in_memory(args, run, 0, run.count);
  for_strips<T, kSumVectors>(run.feature.dim, [&](auto strip) {
    if (args.problem.weights) return sum_in_registers<true, false>(args, run, strip);
    // A choice within the loop would cost what it gains, so only the commonest tables are compiled twice.
    if constexpr (std::is_same_v<S, float> && decltype(strip)::kVectors * kVectorBytes % kCacheLine == 0) {
      if (kPrefetchesNear && (uintptr_t(run.feature.data) | run.feature.dim * sizeof(S)) % kCacheLine == 0)
        return sum_in_registers<false, true>(args, run, strip);
    }
    sum_in_registers<false, false>(args, run, strip);
  });
}

// The first of tied values wins, and so does the first NaN. A minimum is the maximum of the negated values.
template <bool kKeepsWinners, class S, class Strip>
[[gnu::noinline]] void pick_winners(const Forward<S>& args, const BagRun<S>& run, const Strip given) {
  using T = Wide<S>;
  const Strip strip{0, given.last};
  const T sign = run.feature.mode == Mode::kMax ? 1 : -1;
  const RowReader<S> reader = run.reader;
  const int64_t *const ids = run.ids, ahead = run.ahead, last = run.starts[run.count] - 1;
  for (int64_t b = 0; b < run.count; ++b) {
    const int64_t begin = run.starts[b], end = run.starts[b + 1],
                  first = run.first_output + b * args.problem.width + given.first;
    Vec<T> best[Strip::kVectors];
    Mask<T> winner[Strip::kVectors];
    strip.each([&](int v, int64_t, auto) PADDLE_EXT_LAMBDA {
      best[v] = splat<T>(begin < end ? -kInfinity<T> : sign * 0);
      winner[v] = Mask<T>{} + (begin < end ? int32_t(run.position(begin)) : -1);
    });
    Vec<T> total{};  // It is NaN if any value is, and costs less than asking each.
    for (int64_t i = begin; i < end; ++i) {
      reader.prefetch_strip(ids[lesser(i + ahead, last)], given);
      const Mask<T> position = Mask<T>{} + int32_t(run.position(i));
      Vec<T> sum;
      strip.each([&, row = reader.row(ids[i], given.first)](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
        const Vec<T> value = row(column, n) * sign;
        winner[v] = value > best[v] ? position : winner[v];
        best[v] = max(value, best[v]);
        sum = v == 0 ? value : sum + value;
      });
      total += sum;
    }
    // Backwards, so that the first NaN stays.
    for (int64_t i = any(total != total) ? end - 1 : -1; i >= begin; --i) {
      const Mask<T> position = Mask<T>{} + int32_t(run.position(i));
      strip.each([&, row = reader.row(ids[i], given.first)](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
        const Vec<T> value = row(column, n) * sign;
        winner[v] = value != value ? position : winner[v];
        best[v] = value != value ? value : best[v];
      });
    }
    strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
      store(args.out + first + column, best[v] * sign, n);
      if constexpr (kKeepsWinners)
        store_pack(args.winners + first + column,
                   __builtin_convertvector(winner[v], Pack<int32_t, kLanes<T>>), n);
    });
  }
}

// Turns a bag's dots into its weights' gradients.
template <class T>
void through_divisor(Pooling pooling, const Bags& bags, const T* weights, int64_t bag, T* dots) {
  const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
  const double by = divisor(pooling, bags, weights, bag),
               weighted_dots = weighted_dots_of(pooling, bags.ids, weights, dots, begin, end);
  for (int64_t i = begin; i < end; ++i)
    dots[i] =
        pooling.pads(bags.ids[i]) ? 0 : weight_gradient(pooling.mode, weights[i], dots[i], by, weighted_dots);
}

}  // namespace

template <class S>
void kernel(Target, const embedding_bag::Forward<S>& args) {
  for_bag_runs(args.problem, [&](const BagRun<S>& run) {
    if (run.feature.sums()) return sum_bags(args, run);
    if (args.winners)
      return for_strips<Wide<S>, 4>(run.feature.dim,
                                    [&](auto strip) { pick_winners<true>(args, run, strip); });
    for_strips<Wide<S>, lesser(13, kSumVectors)>(run.feature.dim,
                                                 [&](auto strip) { pick_winners<false>(args, run, strip); });
  });
}

template <class S>
void kernel(Target, const embedding_bag::WeightsBackward<S>& args) {
  using T = Wide<S>;
  const embedding_bag::Problem<S>& p = args.problem;
  parallel_zero(args.weights_grad, p.bags.size);
  for_bag_runs(p, [&](const BagRun<S>& run) {
    for (int64_t b = 0; b < run.count; ++b) {
      const auto* grad = args.out_grad + run.first_output + b * p.width;
      for (int64_t i = run.starts[b]; i < run.starts[b + 1]; ++i) {
        run.prefetch_row(run.ids[lesser(i + run.ahead, run.starts[run.count] - 1)]);
        const auto row = run.reader.row(run.ids[i]);
        Lanes<T> dot;
        for_lanes<T>(run.feature.dim, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
          dot.part[part] = fma(pad(row(at, n), n, 0), load(grad + at, n), dot.part[part]);
        });
        args.weights_grad[run.position(i)] = dot.sum();
      }
      if (run.feature.divides())
        through_divisor(run.feature, p.bags, p.weights, run.first_bag + b, args.weights_grad);
    }
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(embedding_bag::Forward);
PADDLE_EXT_EXPORT_ALL_FLOATS(embedding_bag::WeightsBackward);
PADDLE_EXT_EXPORT(embedding_bag::Forward<paddle_ext::embedding_bag::Codes<8>>);
PADDLE_EXT_EXPORT(embedding_bag::Forward<paddle_ext::embedding_bag::Codes<4>>);
PADDLE_EXT_EXPORT(embedding_bag::WeightsBackward<paddle_ext::embedding_bag::Codes<8>>);
PADDLE_EXT_EXPORT(embedding_bag::WeightsBackward<paddle_ext::embedding_bag::Codes<4>>);
