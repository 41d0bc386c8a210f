// A thread takes one point, or 16 bytes of one row.
#include "core/cuda/kernel.cuh"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::sparse_tensor {
namespace {

using cuda::Packet;

template <class S>
PADDLE_EXT_KERNEL find_cells(Cells<S> args) {
  const int64_t i = cuda::item();
  if (i >= args.count) return;
  args.cells[i] = args.sample;
  PADDLE_EXT_DEVICE_UNROLL
  for (int axis = 0; axis < 3; ++axis)
    args.cells[(3 - axis) * args.count + i] =
        args.axes[axis].cell(cuda::widened(args.points[i * args.columns + axis]));
}

template <int kCount, class S>
PADDLE_EXT_KERNEL rectify(Rectify<S> args) {
  const int64_t at = cuda::item() * kCount;
  if (at >= args.size) return;
  const auto gate = cuda::load<kCount>(args.gate + at);
  auto values = cuda::load_stored<kCount>(args.values + at);
  PADDLE_EXT_DEVICE_UNROLL
  for (int i = 0; i < kCount; ++i) values.at[i] = gate.at[i] <= 0 ? S{} : values.at[i];
  *reinterpret_cast<Packet<S, kCount>*>(args.out + at) = values;
}

template <int kCount, class S>
PADDLE_EXT_KERNEL join(Join<S> args) {
  const int64_t at = cuda::item() * kCount, row = cuda::quotient(at, args.width),
                column = at - row * args.width;
  if (row >= args.rows) return;
  Packet<Wide<S>, kCount> whole{};
  if (args.backward) whole = cuda::load<kCount>(args.joined + at);
  const auto transfer = [&](const typename Join<S>::Part& part, int64_t part_row) {
    if (!part.values || !within(column - part.column, part.width) || !within(part_row, part.rows)) return;
    S* piece = part.values + part_row * part.width + column - part.column;
    if (args.backward) return cuda::store(piece, whole);
    const auto values = cuda::load<kCount>(piece);
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kCount; ++i) whole.at[i] += values.at[i];
  };
  if (args.members) {
    const int64_t end = lesser(args.offsets[row + 1], args.parts[0].rows + args.parts[1].rows);
    for (int64_t i = greater(0, args.offsets[row]); i < end; ++i) {
      transfer(args.parts[0], args.members[i]);
      transfer(args.parts[1], uint64_t(args.members[i]) - args.parts[0].rows);
    }
  } else {
    transfer(args.parts[0], row);
    transfer(args.parts[1], row);
  }
  if (!args.backward) cuda::store(args.joined + at, whole);
}

PADDLE_EXT_KERNEL mark_cells(Sites sites, Extents grid, int32_t* rows) {
  const int64_t row = cuda::item();
  const uint64_t key = row < sites.count ? grid.key_of(sites, row) : Extents::kOutside;
  if (key != Extents::kOutside) rows[key] = row;
}

// With channels last. `rows` has each cell's row, or -1.
template <int kCount, class S>
PADDLE_EXT_KERNEL fill_cells(Densify<S> args, const int32_t* rows) {
  const int64_t at = cuda::item() * kCount, cell = cuda::quotient(at, args.channels);
  if (uint64_t(cell) >= args.grid.cells) return;
  Packet<S, kCount> values{};
  if (rows[cell] >= 0)
    values = cuda::load_stored<kCount>(args.values + (rows[cell] - cell) * args.channels + at);
  *reinterpret_cast<Packet<S, kCount>*>(args.dense + at) = values;
}

// With channels first. Neighbouring threads write neighbouring cells, and each reads a sector of one row.
constexpr int kChannelsEach = 8;

template <class S>
PADDLE_EXT_KERNEL fill_planes(Densify<S> args, const int32_t* rows) {
  const int64_t strip = cuda::quotient(cuda::item(), args.grid.cells),
                cell = cuda::item() - strip * args.grid.cells;
  const int64_t first = strip * kChannelsEach;
  if (first >= args.channels) return;
  const int64_t row = rows[cell];
  S* to = args.dense + args.place(cell);
  PADDLE_EXT_DEVICE_UNROLL
  for (int64_t channel = first; channel < first + kChannelsEach; ++channel) {
    if (channel < args.channels)
      to[channel * args.plane] = row < 0 ? S{} : args.values[row * args.channels + channel];
  }
}

template <class S>
PADDLE_EXT_KERNEL gather_cells(Densify<S> args) {
  const int64_t at = cuda::item(), row = cuda::quotient(at, args.channels);
  if (row >= args.sites.count) return;
  const uint64_t key = args.grid.key_of(args.sites, row);
  args.values[at] =
      key == Extents::kOutside ? S{} : args.dense[args.place(key) + (at - row * args.channels) * args.plane];
}

}  // namespace

template <class S>
void launch_kernels(const Cells<S>& args, const cuda::Stream& stream) {
  cuda::launch_items(find_cells<S>, args.count, stream, args);
}

template <class S>
void launch_kernels(const Rectify<S>& args, const cuda::Stream& stream) {
  const auto body = [&](auto n) {
    cuda::launch_items(rectify<decltype(n)::value, S>, args.size / n(), stream, args);
  };
  cuda::with_packets<S>(args.size, body, args.gate, args.values, args.out);
}

template <class S>
void launch_kernels(const Join<S>& args, const cuda::Stream& stream) {
  const auto body = [&](auto n) {
    cuda::launch_items(join<decltype(n)::value, S>, args.rows * args.width / n(), stream, args);
  };
  cuda::with_packets<S>(args.parts[0].width | args.parts[1].width, body, args.parts[0].values,
                        args.parts[1].values, args.joined);
}

template <class S>
void launch_kernels(const Densify<S>& args, const cuda::Stream& stream) {
  if (args.backward)
    return cuda::launch_items(gather_cells<S>, args.sites.count * args.channels, stream, args);
  const int64_t cells = args.grid.cells;
  const cuda::Array<int32_t> rows(cells, stream);
  cuda::fill(rows.data, 0xff, cells * sizeof(int32_t), stream);
  cuda::launch_items(mark_cells, args.sites.count, stream, args.sites, args.grid, rows.data);
  if (args.plane > 1)
    return cuda::launch_items(fill_planes<S>, cells * ceil_div(args.channels, kChannelsEach), stream, args,
                              rows.data);
  const auto body = [&](auto n) {
    cuda::launch_items(fill_cells<decltype(n)::value, S>, cells * args.channels / n(), stream, args,
                       rows.data);
  };
  cuda::with_packets<S>(args.channels, body, args.values, args.dense);
}

}  // namespace paddle_ext::sparse_tensor

PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(sparse_tensor::Cells);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(sparse_tensor::Rectify);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(sparse_tensor::Join);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(sparse_tensor::Densify);
