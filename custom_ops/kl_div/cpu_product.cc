// A tile of the output is summed in a buffer, from copies of blocks of both matrices, while the next blocks
// are prefetched. The order of an element's sum depends on the shapes alone.
#include "core/cpu/math.h"
#include "core/cpu/register_tile.h"
#include "kl_div/product.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using kl_div::Matrix;

// A strip of b's block stays in the first cache, and the blocks and the tile in the second.
constexpr int64_t kTileRows = 256, kTileColumns = 256, kDepth = 128;
// With fewer tiles than this, the depth is cut into parts too, so that every thread has work.
constexpr int64_t kLeastTiles = 16, kLeastPartDepth = 2048;

// Part of a matrix.
template <class S>
struct Block {
  const S* first;
  int64_t rows, columns, pitch;
  bool transposed;

  static Block of(const Matrix<S>& matrix, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    return {matrix.at(row, column), rows, columns, matrix.pitch(), matrix.transposed};
  }

  // Calls put(row, column, vector). Lanes past the last column are zeros.
  template <class Put>
  PADDLE_EXT_INLINE void each_vector(const Put& put) const {
    using T = Wide<S>;
    if (!transposed) {
      for (int64_t row = 0; row < rows; ++row) {
        for_vectors<T>(columns, [&, from = first + row * pitch](int64_t column, auto n)
                                    PADDLE_EXT_LAMBDA { put(row, column, load(from + column, n)); });
      }
      return;
    }
    for (int64_t column = 0; column < columns; column += kLanes<T>) {
      const int64_t count = columns - column;
      for_vectors<T>(rows, [&](int64_t row, auto n) PADDLE_EXT_LAMBDA {
        Vec<T> square[kLanes<T>];
        PADDLE_EXT_UNROLL
        for (int i = 0; i < kLanes<T>; ++i)
          square[i] = i < count ? load(first + (column + i) * pitch + row, n) : Vec<T>{};
        transpose(square);
        PADDLE_EXT_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) put(row + i, column, square[i]);
      });
    }
  }
};

// Prefetches a block a few lines at a time, since a burst would stall the arithmetic.
class Prefetcher {
 public:
  Prefetcher() = default;
  template <class S>
  Prefetcher(const Block<S>& block, int64_t turns)
      : run_(uintptr_t(block.first)),
        runs_(block.transposed ? block.columns : block.rows),
        bytes_((block.transposed ? block.rows : block.columns) * sizeof(S)),
        pitch_(block.pitch * sizeof(S)),
        each_turn_(ceil_div(runs_ * ceil_div(bytes_, kCacheLine), turns)) {}

  PADDLE_EXT_INLINE void turn() {
    for (int64_t line = 0; line < each_turn_ && runs_ > 0; ++line) {
      prefetch_far(run_ + at_);
      at_ += kCacheLine;
      if (at_ >= bytes_) at_ = 0, run_ += pitch_, --runs_;
    }
  }

 private:
  uintptr_t run_ = 0;
  int64_t runs_ = 0, bytes_ = 0, pitch_ = 0, each_turn_ = 0, at_ = 0;
};

// Some of the output's rows and columns, over a range of the depth.
struct Tile {
  int64_t part, row, rows, column, columns, begin, end;
};

template <class S>
class Tiles {
  using T = Wide<S>;
  static constexpr int64_t kStrip = kMaxVectors * kLanes<T>, kPitchOfA = kDepth + kCacheLine / sizeof(T);

 public:
  explicit Tiles(const kl_div::Product<S>& args)
      : args_(args),
        down_(ceil_div(args.a.rows, kTileRows)),
        across_(ceil_div(args.b.columns, kTileColumns)),
        part_depth_(
            greater(kLeastPartDepth,
                    round_up(ceil_div(args.a.columns, ceil_div(kLeastTiles, down_ * across_)), kDepth))),
        parts_(ceil_div(args.a.columns, part_depth_)),
        partials_(parts_ > 1 ? parts_ * args.a.rows * args.b.columns : 0) {}

  void run() const {
    const int64_t count = parts_ * down_ * across_;
    // A task takes several tiles, so that it knows what to prefetch.
    parallel_blocks(count, lesser(4, ceil_div(count, 2 * kLeastTiles)), [&](int64_t begin, int64_t end) {
      const Workspace space;
      for (int64_t index = begin; index < end; ++index) {
        sum(tile(index), index + 1 < end ? tile(index + 1) : Tile{}, space);
        write(tile(index), space.sums);
      }
    });
    if (parts_ > 1) merge_parts();
  }

 private:
  // The sums and b's block are held strip after strip.
  struct Workspace {
    const Buffer<T> memory{kTileRows * (kTileColumns + kPitchOfA) + kDepth * kTileColumns};
    T *const sums = memory.data(), *const a = sums + kTileRows * kTileColumns,
             *const b = a + kTileRows * kPitchOfA;
  };

  static int64_t in_strips(int64_t height, uint64_t row, uint64_t column) {
    return (column / kStrip * height + row) * kStrip + column % kStrip;
  }

  Tile tile(int64_t index) const {
    const int64_t part = index / (down_ * across_), begin = part * part_depth_;
    // Neighbouring tiles share their blocks of the larger matrix.
    const bool downwards = down_ < across_;
    const int64_t row = (downwards ? index : index / across_) % down_ * kTileRows;
    const int64_t column = (downwards ? index / down_ : index) % across_ * kTileColumns;
    return {part,
            row,
            lesser(kTileRows, args_.a.rows - row),
            column,
            lesser(kTileColumns, args_.b.columns - column),
            begin,
            lesser(begin + part_depth_, args_.a.columns)};
  }

  std::pair<Block<T>, Block<S>> blocks(const Tile& tile, int64_t at) const {
    const int64_t depth = lesser(kDepth, tile.end - at);
    return {Block<T>::of(args_.a, tile.row, tile.rows, at, depth),
            Block<S>::of(args_.b, at, depth, tile.column, tile.columns)};
  }

  void sum(const Tile& tile, const Tile& next, const Workspace& space) const {
    const int64_t strips = ceil_div(tile.columns, kStrip);
    const int64_t turns = strips * ceil_div(tile.rows, kRowsFor<kMaxVectors>);
    Prefetcher out;
    if (args_.accumulates && parts_ == 1) {
      const Matrix<T> whole{args_.out, args_.a.rows, args_.b.columns, false};
      out = {Block<T>::of(whole, tile.row, tile.rows, tile.column, tile.columns),
             turns * ceil_div(tile.end - tile.begin, kDepth)};
    }
    for (int64_t at = tile.begin; at < tile.end; at += kDepth) {
      const auto [a, b] = blocks(tile, at);
      a.each_vector([to = space.a](int64_t row, int64_t column, Vec<T> value)
                        PADDLE_EXT_LAMBDA { store(to + row * kPitchOfA + column, value); });
      // The last strip's spare vectors are multiplied too, and must hold nothing that is slow, or undefined.
      if (tile.columns % kStrip)
        memset(space.b + (strips - 1) * kDepth * kStrip, 0, kDepth * kStrip * sizeof(T));
      b.each_vector([to = space.b](int64_t row, int64_t column, Vec<T> value)
                        PADDLE_EXT_LAMBDA { store(to + in_strips(kDepth, row, column), value); });
      const auto [next_a, next_b] =
          at + kDepth < tile.end ? blocks(tile, at + kDepth) : blocks(next, next.begin);
      Prefetcher ahead[] = {{next_a, turns}, {next_b, turns}, out};
      for (int64_t strip = 0; strip < strips; ++strip) {
        (at == tile.begin ? multiply_strip<Start::kAfresh>
                          : multiply_strip<Start::kApart>)(space.a, space.b + strip * kDepth * kStrip,
                                                           tile.rows, b.rows,
                                                           space.sums + strip * kTileRows * kStrip, ahead);
      }
      out = ahead[2];
    }
  }

  template <Start kStart>
  [[gnu::noinline]] static void multiply_strip(const T* a, const T* b, int64_t rows, int64_t depth, T* sums,
                                               Prefetcher (&ahead)[3]) {
    for_row_tiles<kRowsFor<kMaxVectors>>(rows, [&](int64_t first, auto count) PADDLE_EXT_LAMBDA {
      for (Prefetcher& prefetcher : ahead) prefetcher.turn();
      multiply_add<count(), kMaxVectors, T, kStart>(
          [&](int r) { return a + (first + r) * kPitchOfA; }, 1, reinterpret_cast<const Vec<T>*>(b), depth,
          [&](int r) { return reinterpret_cast<Vec<T>*>(sums + (first + r) * kStrip); });
    });
  }

  // Returns body(row, column, sum, count), which puts a finished sum in the output.
  auto finisher(const Writer& writer) const {
    return [&writer, args = args_](int64_t row, int64_t column, Vec<T> sum, auto n) PADDLE_EXT_LAMBDA {
      T* const to = args.out + row * args.b.columns + column;
      if (args.accumulates) return store(to, load(to, n) + sum, n);
      if (args.bias) sum += load(args.bias + column, n);
      writer(to, args.softcap ? T(args.softcap) * Math::tanh(sum * T(1 / args.softcap)) : sum, n);
    };
  }

  void write(const Tile& tile, const T* sums) const {
    const int64_t columns = args_.b.columns, size = args_.a.rows * columns;
    const Writer writer(size * sizeof(T));
    const auto finish = finisher(writer);
    T* const partial = parts_ > 1 ? &partials_[tile.part * size] : nullptr;
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      for_vectors<T>(tile.columns, [&, first = tile.column](int64_t at, auto n) PADDLE_EXT_LAMBDA {
        const Vec<T> sum = load(sums + in_strips(kTileRows, row - tile.row, at));
        if (partial) return store(partial + row * columns + first + at, sum, n);
        finish(row, first + at, sum, n);
      });
    }
  }

  void merge_parts() const {
    const int64_t columns = args_.b.columns, size = args_.a.rows * columns;
    parallel_blocks(args_.a.rows, rows_per_task(parts_ * columns), [&](int64_t begin, int64_t end) {
      const Writer writer(0);
      const auto finish = finisher(writer);
      for (int64_t row = begin; row < end; ++row) {
        for_vectors<T>(columns, [&](int64_t column, auto n) {
          Vec<T> sum{};
          for (int64_t part = 0; part < parts_; ++part)
            sum += load(&partials_[part * size + row * columns + column], n);
          finish(row, column, sum, n);
        });
      }
    });
  }

  const kl_div::Product<S>& args_;
  const int64_t down_, across_, part_depth_, parts_;
  const Buffer<T> partials_;
};

}  // namespace

template <class S>
void kernel(Target, const kl_div::Product<S>& args) {
  Tiles<S>(args).run();
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(kl_div::Product);
