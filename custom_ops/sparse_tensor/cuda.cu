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
  for (int axis = 0; axis < 3; ++axis) {
    const VoxelAxis cut = args.axes[axis];
    const Wide<S> position = cuda::widened(args.points[i * args.columns + axis]);
    args.cells[(3 - axis) * args.count + i] = args.hard ? cut.hard_cell<S>(position) : cut.cell(position);
  }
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
    auto values = args.backward ? whole : cuda::load<kCount>(piece);
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kCount; ++i) values.at[i] *= part.sign;
    if (args.backward) return cuda::store(piece, values);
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

template <int kCount, class S>
PADDLE_EXT_KERNEL multiply(Multiply<S> args) {
  const int64_t at = cuda::item() * kCount, g = cuda::quotient(at, args.width), column = at - g * args.width;
  if (g >= args.rows) return;
  const int64_t first = args.row_of(0, g), second = args.row_of(1, g);
  if (first < 0 || second < 0) return;
  const auto store_product = [](const S* a, const S* b, S* to) {
    auto product = cuda::load<kCount>(a);
    const auto other = cuda::load<kCount>(b);
    PADDLE_EXT_DEVICE_UNROLL
    for (int i = 0; i < kCount; ++i) product.at[i] *= other.at[i];
    cuda::store(to, product);
  };
  const int64_t x_at = first * args.width + column, y_at = second * args.width + column;
  if (args.out) store_product(args.factors[0] + x_at, args.factors[1] + y_at, args.out + at);
  if (args.grads[0]) store_product(args.out_grad + at, args.factors[1] + y_at, args.grads[0] + x_at);
  if (args.grads[1]) store_product(args.out_grad + at, args.factors[0] + x_at, args.grads[1] + y_at);
}

template <int kCount, class S>
PADDLE_EXT_KERNEL gather(Gather<S> args) {
  const int64_t at = cuda::item() * kCount, place = cuda::quotient(at, args.width);
  const int64_t group = cuda::quotient(place, args.slots.each), slot = place - group * args.slots.each;
  if (group >= args.slots.groups) return;
  const int64_t member = slot < args.slots.filled(group) ? args.slots.member(group, slot) : -1;
  auto& gathered = *reinterpret_cast<Packet<S, kCount>*>(args.gathered + at);
  if (!within(member, args.count)) {
    if (!args.backward) gathered = {};
    return;
  }
  auto& row = *reinterpret_cast<Packet<S, kCount>*>(args.rows + ((member - place) * args.width + at));
  if (args.backward) {
    row = gathered;
  } else {
    gathered = row;
  }
}

PADDLE_EXT_KERNEL list_voxels(ListVoxels args) {
  if (cuda::item() < args.slots.groups) args.write(cuda::item());
}

PADDLE_EXT_KERNEL mark_cells(Sites sites, Extents grid, int32_t* rows) {
  const int64_t row = cuda::item();
  const uint64_t key = row < sites.count ? grid.key_of(sites, row) : Extents::kOutside;
  if (key != Extents::kOutside) rows[key] = row;
}

// Writes channels last. `rows` has each cell's row, or -1.
template <int kCount, class S>
PADDLE_EXT_KERNEL fill_cells(Densify<S> args, const int32_t* rows) {
  const int64_t at = cuda::item() * kCount, cell = cuda::quotient(at, args.channels);
  if (uint64_t(cell) >= args.grid.cells) return;
  Packet<S, kCount> values{};
  if (rows[cell] >= 0)
    values = cuda::load_stored<kCount>(args.values + (rows[cell] - cell) * args.channels + at);
  *reinterpret_cast<Packet<S, kCount>*>(args.dense + at) = values;
}

// With channels first, neighbouring threads write neighbouring cells, and each reads a sector of one row.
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
void launch_kernels(const Multiply<S>& args, const cuda::Stream& stream) {
  const auto body = [&](auto n) {
    cuda::launch_items(multiply<decltype(n)::value, S>, args.rows * args.width / n(), stream, args);
  };
  cuda::with_packets<S>(args.width, body, args.factors[0], args.factors[1], args.out, args.out_grad,
                        args.grads[0], args.grads[1]);
}

template <class S>
void launch_kernels(const Gather<S>& args, const cuda::Stream& stream) {
  if (args.backward) cuda::fill(args.rows, 0, args.count * args.width * sizeof(S), stream);
  const int64_t size = args.slots.groups * args.slots.each * args.width;
  const auto body = [&](auto n) {
    cuda::launch_items(gather<decltype(n)::value, S>, size / n(), stream, args);
  };
  cuda::with_packets<S>(args.width, body, args.rows, args.gathered);
}

void launch_kernels(const ListVoxels& args, const cuda::Stream& stream) {
  cuda::launch_items(list_voxels, args.slots.groups, stream, args);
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

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_tensor::Cells);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_tensor::Rectify);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_tensor::Join);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_tensor::Multiply);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_tensor::Gather);
PADDLE_EXT_EXPORT_CUDA(sparse_tensor::ListVoxels);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_tensor::Densify);
