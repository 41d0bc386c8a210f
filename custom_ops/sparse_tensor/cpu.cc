#include <algorithm>
#include <atomic>

#include "core/cpu/kernel.h"
#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

// Whole cache lines go through the writer, whatever they hold.
void write_bytes(const Writer& writer, void* target, const void* source, int64_t bytes) {
  char* to = static_cast<char*>(target);
  const char* from = static_cast<const char*>(source);
  int64_t at = lesser(bytes, -uintptr_t(to) % kCacheLine);
  const int64_t end = at + (bytes - at) / kCacheLine * kCacheLine;
  memcpy(to, from, at);
  for (Vec<float> vector; at < end; at += sizeof vector) {
    memcpy(&vector, from + at, sizeof vector);
    writer(reinterpret_cast<float*>(to + at), vector);
  }
  memcpy(to + end, from + end, bytes - end);
}

// Each takes the row of every cell, or -1. A run of cells is made up in the cache, and written once.
template <class S>
void fill_cells(const sparse_tensor::Densify<S>& args, const int32_t* rows) {
  const int64_t channels = args.channels, run = greater(1, 2048 / channels);
  parallel_blocks(args.grid.cells, 64 * run, [&](int64_t begin, int64_t end) {
    const Writer writer(args.grid.cells * channels * sizeof(S));
    const Buffer<S> line(run * channels);
    for (int64_t first = begin; first < end; first += run) {
      const int64_t count = lesser(run, end - first);
      memset(line.data(), 0, count * channels * sizeof(S));
      for (int64_t i = 0; i < count; ++i) {
        if (rows[first + i] >= 0)
          std::copy_n(args.values + rows[first + i] * channels, channels, &line[i * channels]);
      }
      write_bytes(writer, args.dense + first * channels, line.data(), count * channels * sizeof(S));
    }
  });
}

template <class S>
void fill_planes(const sparse_tensor::Densify<S>& args, const int32_t* rows) {
  constexpr int64_t kRun = 2048;
  const int64_t runs = ceil_div(args.plane, kRun), channels = args.channels;
  parallel_for(args.grid.cells / args.plane * runs, [&](int64_t task) {
    const Writer writer(args.grid.cells * channels * sizeof(S));
    const int64_t first = task / runs * args.plane + task % runs * kRun;
    const int64_t count = lesser(kRun, args.plane - task % runs * kRun);
    struct Held {
      int32_t cell, row;
    } held[kRun];
    int64_t found = 0;
    for (int32_t i = 0; i < count; ++i) {
      held[found] = {i, rows[first + i]};
      found += rows[first + i] >= 0;
    }
    S line[kRun] = {};  // Every channel leaves the same cells at zero.
    for (int64_t channel = 0; channel < channels; ++channel) {
      const S* column = args.values + channel;
      for (int64_t i = 0; i < found; ++i) line[held[i].cell] = column[held[i].row * channels];
      write_bytes(writer, args.dense + args.place(first) + channel * args.plane, line, count * sizeof(S));
    }
  });
}

}  // namespace

template <class S>
void kernel(Target, const sparse_tensor::Cells<S>& args) {
  parallel_blocks(args.count, 4096, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) args.cells[i] = args.sample;
    for (int axis = 0; axis < 3; ++axis) {
      const sparse_tensor::VoxelAxis cut = args.axes[axis];
      const S* along = args.points + axis;
      int64_t* cells = args.cells + (3 - axis) * args.count;
      for (int64_t i = begin, columns = args.columns; i < end; ++i)
        cells[i] =
            args.hard ? cut.hard_cell<S>(widen(along[i * columns])) : cut.cell(widen(along[i * columns]));
    }
  });
}

template <class Index>
void kernel(Target, const sparse_tensor::CopyAscending<Index>& args) {
  std::atomic<bool> ascending{true};
  // Each vector is compared with the one that starts a site earlier. The first site has none before it.
  const auto copy = [&](int64_t begin, int64_t end, int64_t step_back) {
    const sparse_tensor::CopyAscending<Index> own = args;
    Mask<Index> good = splat<Index>(-1);
    for_vectors<Index>(end - begin, [&](int64_t offset, auto n) PADDLE_EXT_LAMBDA {
      Mask<Index> inside = splat<Index>(-1), later = splat<Index>(step_back - 1);
      for (int axis = own.grid.axes; axis-- > 0;) {
        const int64_t at = axis * own.count + begin + offset;
        const Vec<Index> sites = load_pack<kLanes<Index>>(own.sites + at, n),
                         before = load_pack<kLanes<Index>>(own.sites + at - step_back, n);
        const Index last = lesser(own.grid.sizes[axis] - 1, std::numeric_limits<Index>::max());
        inside &= (sites >= 0) & (sites <= last);
        later = (sites > before) | ((sites == before) & later);
        store_pack(own.copy + at, sites, n);
      }
      if constexpr (std::is_same_v<decltype(n), Full>) {
        good &= inside & later;
      } else {
        for (int lane = 0; lane < n; ++lane) good[0] &= inside[lane] & later[lane];
      }
    });
    for (int lane = 0; lane < kLanes<Index>; ++lane) {
      if (!good[lane]) ascending = false;
    }
  };
  copy(0, lesser(1, args.count), 0);
  parallel_blocks(args.count, kTaskElements / 4, [&](int64_t begin, int64_t end) {
    if (ascending) copy(greater(1, begin), end, 1);
  });
  args.ascending = ascending;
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
          store(piece + at, part.sign * load(whole + at, n), n);
        } else {
          store(whole + at, load(whole + at, n) + part.sign * load(piece + at, n), n);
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

template <class S>
void kernel(Target, const sparse_tensor::Multiply<S>& args) {
  const int64_t width = args.width;
  const auto multiply = [=](const S* a, const S* b, S* to) PADDLE_EXT_LAMBDA {
    for_vectors<Wide<S>>(width, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
      store(to + at, load(a + at, n) * load(b + at, n), n);
    });
  };
  parallel_blocks(width ? args.rows : 0, rows_per_task(width), [&](int64_t begin, int64_t end) {
    for (int64_t g = begin; g < end; ++g) {
      const int64_t rows[] = {args.row_of(0, g), args.row_of(1, g)};
      require(rows[0] >= 0 && rows[1] >= 0, "members do not describe the rows of x and y");
      const S* factors[] = {args.factors[0] + rows[0] * width, args.factors[1] + rows[1] * width};
      if (args.out) multiply(factors[0], factors[1], args.out + g * width);
      for (int i = 0; i < 2; ++i) {
        if (args.grads[i])
          multiply(args.out_grad + g * width, factors[1 - i], args.grads[i] + rows[i] * width);
      }
    }
  });
}

template <class S>
void kernel(Target, const sparse_tensor::Gather<S>& args) {
  const sparse_tensor::Slots slots = args.slots;
  const int64_t width = args.width, group_size = slots.each * width;
  if (args.backward) parallel_zero(args.rows, args.count * width);
  parallel_blocks(group_size ? slots.groups : 0, rows_per_task(group_size), [&](int64_t begin, int64_t end) {
    if (!args.backward && slots.offsets)
      memset(args.gathered + begin * group_size, 0, (end - begin) * group_size * sizeof(S));
    for (int64_t group = begin; group < end; ++group) {
      for (int64_t slot = 0, filled = slots.filled(group); slot < filled; ++slot) {
        const int64_t member = slots.member(group, slot);
        require(within(member, args.count), "members hold the row ", member, ", outside [0, ", args.count,
                ")");
        S *row = args.rows + member * width, *place = args.gathered + group * group_size + slot * width;
        memcpy(args.backward ? row : place, args.backward ? place : row, width * sizeof(S));
      }
    }
  });
}

void kernel(Target, const sparse_tensor::ListVoxels& args) {
  for (int64_t voxel = 0; voxel < args.slots.groups; ++voxel) args.write(voxel);
}

template <class S>
void kernel(Target, const sparse_tensor::Densify<S>& args) {
  if (args.backward) {
    return parallel_blocks(args.sites.count, rows_per_task(args.channels), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const uint64_t key = args.grid.key_of(args.sites, row);
        const S* cell = key == Extents::kOutside ? nullptr : args.dense + args.place(key);
        for (int64_t channel = 0; channel < args.channels; ++channel)
          args.values[row * args.channels + channel] = cell ? cell[channel * args.plane] : S{};
      }
    });
  }
  const Buffer<int32_t> rows(args.grid.cells);
  parallel_blocks(rows.size(), 8 * kTaskElements,
                  [&](int64_t begin, int64_t end) { std::fill_n(&rows[begin], end - begin, -1); });
  for (int64_t row = 0; row < args.sites.count; ++row) {
    if (const uint64_t key = args.grid.key_of(args.sites, row); key != Extents::kOutside) rows[key] = row;
  }
  if (args.plane > 1) return fill_planes(args, rows.data());
  fill_cells(args, rows.data());
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_tensor::Cells);
PADDLE_EXT_EXPORT(sparse_tensor::CopyAscending<int32_t>);
PADDLE_EXT_EXPORT(sparse_tensor::CopyAscending<int64_t>);
PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_tensor::Rectify);
PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_tensor::Join);
PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_tensor::Multiply);
PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_tensor::Gather);
PADDLE_EXT_EXPORT(sparse_tensor::ListVoxels);
PADDLE_EXT_EXPORT_ALL_FLOATS(sparse_tensor::Densify);
