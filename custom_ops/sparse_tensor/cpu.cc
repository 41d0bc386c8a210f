#include "core/cpu/kernel.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::PADDLE_EXT_TARGET {

template <class S>
void kernel(Target, const sparse_tensor::Cells<S>& args) {
  parallel_blocks(args.count, 4096, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) args.cells[i] = args.sample;
    for (int axis = 0; axis < 3; ++axis) {
      const double size = args.size[axis], low = args.low[axis];
      // As the points' own type would hold them, so that a point given as a bound's number lies on it.
      const double first = widen(narrow<S>(low)), limit = widen(narrow<S>(args.high[axis]));
      const S* along = args.points + axis;
      int64_t* cells = args.cells + (3 - axis) * args.count;
      for (int64_t i = begin, columns = args.columns; i < end; ++i) {
        const double position = widen(along[i * columns]);
        const double cell = position > low ? (position - low) / size : 0;
        const bool inside = (position >= first) & (position < limit) & (-kInfinity<double> < position) &
                            (cell < double(kMaxCells));
        cells[i] = inside ? cell : -1;
      }
    }
  });
}

template <class S>
void kernel(Target, const sparse_tensor::Rectify<S>& args) {
  parallel_blocks(args.size, kTaskElements, [&](int64_t begin, int64_t end) {
    const Writer writer(args.size * sizeof(S));
    const S *gate = args.gate + begin, *values = args.values + begin;
    S* out = args.out + begin;
    for_vectors<Wide<S>>(end - begin, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
      prefetch(gate, at + 1024);
      writer(out + at, load(gate + at, n) <= 0 ? Vec<Wide<S>>{} : load(values + at, n), n);  // NaN passes.
    });
  });
}

template <class S>
void kernel(Target, const sparse_tensor::Join<S>& args) {
  for (const auto& part : args.parts) {
    if (args.backward && args.members && part.values) parallel_zero(part.values, part.rows * part.width);
  }
  parallel_blocks(args.rows, rows_per_task(args.width), [&](int64_t begin, int64_t end) {
    const sparse_tensor::Join<S> join = args;
    if (!join.backward) memset(join.joined + begin * join.width, 0, (end - begin) * join.width * sizeof(S));
    const auto transfer = [&](int64_t row, const auto& part, int64_t part_row) PADDLE_EXT_LAMBDA {
      if (!part.values) return;
      S *whole = join.joined + row * join.width + part.column, *piece = part.values + part_row * part.width;
      for_vectors<Wide<S>>(part.width, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
        if (join.backward) {
          store(piece + at, load(whole + at, n), n);
        } else {
          store(whole + at, load(whole + at, n) + load(piece + at, n), n);
        }
      });
    };
    for (int64_t row = begin; row < end; ++row) {
      if (!join.members) {
        for (const auto& part : join.parts) transfer(row, part, row);
        continue;
      }
      for (int64_t i = join.offsets[row]; i < join.offsets[row + 1]; ++i) {
        const int64_t member = join.members[i];
        const bool second = member >= join.parts[0].rows;
        transfer(row, join.parts[second], second ? member - join.parts[0].rows : member);
      }
    }
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(sparse_tensor::Cells);
PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(sparse_tensor::Rectify);
PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(sparse_tensor::Join);
