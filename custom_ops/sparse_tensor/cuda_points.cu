// Sites are found by a binary search of their sorted keys. A thread pools one column of one group.
#include "core/cuda/kernel.cuh"
#include "sparse_tensor/points.h"

namespace paddle_ext::sparse_tensor {
namespace {

struct SortedSites {
  __device__ int64_t operator()(uint64_t key) const {
    if (count == 0) return -1;
    const int64_t place = cuda::last_where(count, [&](int64_t i) { return keys[i] <= key; });
    return keys[place] == key ? int64_t{rows[place]} : -1;
  }

  const uint64_t* keys;
  const uint32_t* rows;
  int64_t count;
};

PADDLE_EXT_KERNEL list_site_keys(Sites sites, Extents grid, uint64_t* keys, uint32_t* rows) {
  const int64_t row = cuda::item();
  if (row >= sites.count) return;
  const uint64_t key = grid.key_of(sites, row);
  keys[row] = key == Extents::kOutside ? grid.cells : key;
  rows[row] = row;
}

template <class Search>
PADDLE_EXT_KERNEL search_sites(Search args, SortedSites row_of) {
  if (cuda::item() < args.points) args.write(cuda::item(), row_of);
}

template <class Search>
void search(const Search& args, const cuda::Stream& stream) {
  const int64_t count = args.sites.count;
  const cuda::Array<uint64_t> keys(2 * count, stream);
  const cuda::Array<uint32_t> rows(2 * count, stream);
  cuda::launch_items(list_site_keys, count, stream, args.sites, args.grid, keys.data, rows.data);
  if (count > 0) {
    cuda::sort_pairs(keys.data, keys.data + count, rows.data, rows.data + count, count,
                     bit_width(args.grid.cells | 1), stream);
  }
  cuda::launch_items(search_sites<Search>, args.points, stream, args,
                     SortedSites{keys.data + count, rows.data + count, count});
}

template <class S>
PADDLE_EXT_KERNEL pool_points(Pool<S> args) {
  const int64_t place = cuda::item(), group = cuda::quotient(place, args.width),
                column = place - group * args.width;
  if (group >= args.groups) return;
  if (args.backward) {
    const Wide<S> divisor = args.each_row(group, [](int64_t) {});
    const S share = narrow<S>(widen(args.pooled[place]) / divisor);
    args.each_row(group, [&](int64_t row) { args.features[row * args.width + column] = share; });
  } else {
    double sum = 0;
    const double divisor =
        args.each_row(group, [&](int64_t row) { sum += widen(args.features[row * args.width + column]); });
    args.pooled[place] = narrow<S>(Wide<S>(sum / divisor));
  }
}

}  // namespace

void launch_kernels(const FindRows& args, const cuda::Stream& stream) { search(args, stream); }

template <class T>
void launch_kernels(const FindCorners<T>& args, const cuda::Stream& stream) {
  search(args, stream);
}

template <class S>
void launch_kernels(const Pool<S>& args, const cuda::Stream& stream) {
  if (args.backward && args.points * args.width > 0)
    cuda::fill(args.features, 0, args.points * args.width * sizeof(S), stream);
  cuda::launch_items(pool_points<S>, args.groups * args.width, stream, args);
}

}  // namespace paddle_ext::sparse_tensor

PADDLE_EXT_EXPORT_CUDA(sparse_tensor::FindRows);
PADDLE_EXT_EXPORT_CUDA(sparse_tensor::FindCorners<float>);
PADDLE_EXT_EXPORT_CUDA(sparse_tensor::FindCorners<double>);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(sparse_tensor::Pool);
