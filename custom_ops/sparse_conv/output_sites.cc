// Finds a convolution's output sites.
#include <algorithm>

#include "core/cpu/sort.h"
#include "sparse_conv/neighbour_map.h"

namespace paddle_ext::sparse_conv {
namespace {

// About how many keys are listed at once, with their repeats.
constexpr int64_t kRoundKeys = 1 << 20;
// Up to this many cells for each site, a bitmap of the grid is cheaper than a sort.
constexpr int64_t kCellsWorthMarking = 512;

// The coordinates, times `scale`, that a site reaches along one axis.
struct AxisReach {
  AxisReach(const Geometry& g, int axis, bool is_transposed, int64_t key_scale)
      : taps(g.kernel[axis]),
        stride(g.stride[axis]),
        padding(g.padding[axis]),
        dilation(g.dilation[axis]),
        limit((is_transposed ? g.fine : g.coarse)[axis + 1]),
        scale(key_scale),
        shift(stride & (stride - 1) ? -1 : __builtin_ctzll(stride)),
        transposed(is_transposed) {}

  int64_t collect(int64_t site, int64_t* reached) const {
    int64_t count = 0;
    for (int64_t k = taps - 1; k >= 0; --k) {
      int64_t other = site * stride - padding + k * dilation;
      bool on_lattice = true;
      if (!transposed) {
        const int64_t exact = site + padding - k * dilation;
        other = shift >= 0 ? exact >> shift : exact / stride;
        on_lattice = other * stride == exact;
      }
      reached[count] = uint64_t(other) * scale;
      count += within(other, limit) & on_lattice;  // The next one overwrites a miss.
    }
    return count;
  }

  int64_t taps, stride, padding, dilation, limit, scale;
  int64_t shift;  // log2(stride), or -1 if that is not whole.
  bool transposed;
};

// Calls take(line, widths, count), for the keys line + widths[i] that sites [begin, end) reach, with repeats.
template <class Index, class Take>
void for_keys_reached(const OutputSites& args, const Grid& grid, const Index* indices, int64_t begin,
                      int64_t end, const Take& take) {
  const Geometry& g = args.geometry;
  const int64_t sites = args.sites.count;
  const AxisReach depth(g, 0, args.transposed, grid.strides[1]),
      height(g, 1, args.transposed, grid.strides[2]), width(g, 2, args.transposed, 1);
  const Buffer<int64_t> d(depth.taps), h(height.taps), w(width.taps), run((end - begin) * width.taps + 1);
  // Sites on one line share their depths and heights, and most of their widths are repeats.
  for (int64_t i = begin; i < end;) {
    const int64_t sample = indices[i], z = indices[sites + i], y = indices[2 * sites + i];
    int64_t widths = 0, last = -1;
    do {
      for (int64_t j = 0, n = width.collect(indices[3 * sites + i], w.data()); j < n; ++j) {
        run[widths] = w[j];
        widths += w[j] != last;
        last = w[j];
      }
    } while (++i < end && indices[2 * sites + i] == y && indices[sites + i] == z && indices[i] == sample);
    const int64_t depths = depth.collect(z, d.data()), heights = height.collect(y, h.data());
    for (int64_t a = 0; a < depths; ++a) {
      for (int64_t b = 0; b < heights; ++b) take(sample * grid.strides[0] + d[a] + h[b], run.data(), widths);
    }
  }
}

// Returns how many keys are left.
int64_t sort_and_drop_repeats(Buffer<int64_t>& keys, int64_t largest) {
  radix_sort(keys, largest, [](int64_t key) { return key; });
  int64_t distinct = 0, last = -1;
  int64_t* key = keys.data();
  for (int64_t i = 0, size = keys.size(); i < size; ++i) {
    const int64_t current = key[i];
    key[distinct] = current;
    distinct += current != last;
    last = current;
  }
  return distinct;
}

struct DistinctKeys {
  Buffer<int64_t> keys;
  int64_t count = 0;
};

int64_t sites_per_task(const Geometry& g) { return greater(1, 2 * kTaskElements / g.taps()); }

// In rounds, each of which adds to the distinct keys so far. Rounds grow with those, so the time is linear.
template <class Index>
DistinctKeys find_by_sorting(const OutputSites& args, const Grid& grid, const Index* indices) {
  const Geometry& g = args.geometry;
  const int64_t sites = args.sites.count, grain = sites_per_task(g);
  int64_t keys_per_site = 1;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t on_lattice = ceil_div(g.kernel[axis] * g.dilation[axis], g.stride[axis]);
    keys_per_site *= args.transposed ? g.kernel[axis] : lesser(g.kernel[axis], on_lattice);
  }
  DistinctKeys found;
  for (int64_t first = 0; first < sites;) {
    const int64_t taken = lesser(sites - first, ceil_div(greater(kRoundKeys, found.count), keys_per_site));
    std::vector<Buffer<int64_t>> pieces(ceil_div(taken, grain));
    parallel_blocks(taken, grain, [&](int64_t begin, int64_t end) {
      const Buffer<int64_t> piece((end - begin) * g.taps());
      int64_t* next = piece.data();
      for_keys_reached(args, grid, indices, first + begin, first + end,
                       [&](int64_t line, const int64_t* widths, int64_t count) {
                         next = std::transform(widths, widths + count, next,
                                               [=](int64_t x) { return line + x; });
                       });
      pieces[begin / grain] = Buffer<int64_t>::copy_of(piece.data(), next - piece.data());
    });
    std::vector<int64_t> starts{found.count};
    for (const auto& piece : pieces) starts.push_back(starts.back() + piece.size());
    Buffer<int64_t> joined(starts.back());
    std::copy_n(found.keys.data(), found.count, joined.data());
    parallel_for(pieces.size(), [&](int64_t i) {
      std::copy_n(pieces[i].data(), pieces[i].size(), joined.data() + starts[i]);
    });
    pieces.clear();
    found.keys = std::move(joined);
    found.count = sort_and_drop_repeats(found.keys, grid.cells - 1);
    first += taken;
  }
  return found;
}

// Marks the output sites in a bitmap of the whole grid.
template <class Index>
DistinctKeys find_by_marking(const OutputSites& args, const Grid& grid, const Index* indices) {
  constexpr int64_t kWordsPerTask = 1 << 13;
  const Buffer<uint64_t> words(ceil_div(grid.cells, 64));
  parallel_zero(words.data(), words.size());
  parallel_blocks(args.sites.count, sites_per_task(args.geometry), [&](int64_t begin, int64_t end) {
    for_keys_reached(args, grid, indices, begin, end,
                     [marks = words.data()](int64_t line, const int64_t* widths, int64_t count) {
                       for (int64_t i = 0; i < count; ++i) {
                         const uint64_t key = line + widths[i];
                         __atomic_fetch_or(marks + key / 64, uint64_t{1} << key % 64, __ATOMIC_RELAXED);
                       }
                     });
  });
  std::vector<std::vector<int64_t>> pieces(ceil_div(words.size(), kWordsPerTask));
  parallel_blocks(words.size(), kWordsPerTask, [&](int64_t begin, int64_t end) {
    int32_t marked[kWordsPerTask];
    int64_t count = 0;
    for (int64_t i = begin; i < end; count += words[i++] != 0) marked[count] = i - begin;
    std::vector<int64_t> piece;
    piece.reserve(4 * count);
    for (int64_t i = 0; i < count; ++i) {
      for (uint64_t word = words[begin + marked[i]]; word; word &= word - 1)
        piece.push_back((begin + marked[i]) * 64 + __builtin_ctzll(word));
    }
    pieces[begin / kWordsPerTask] = std::move(piece);
  });
  std::vector<int64_t> starts{0};
  for (const auto& piece : pieces) starts.push_back(starts.back() + piece.size());
  DistinctKeys found{Buffer<int64_t>(starts.back()), starts.back()};
  parallel_for(pieces.size(), [&](int64_t i) {
    std::copy(pieces[i].begin(), pieces[i].end(), found.keys.data() + starts[i]);
  });
  return found;
}

template <class Index>
void output_sites(const OutputSites& args, const Index* indices) {
  const Geometry& g = args.geometry;
  const int64_t sites = args.sites.count;
  const bool transposed = args.transposed;
  Grid(transposed ? g.coarse : g.fine).keys(indices, sites);  // Checks the sites.
  const Grid grid(transposed ? g.fine : g.coarse);
  const bool crowded = grid.cells / kCellsWorthMarking < sites;
  const auto [keys, count] =
      crowded ? find_by_marking(args, grid, indices) : find_by_sorting(args, grid, indices);
  require(count <= kMaxItems, "there may be at most ", kMaxItems, " output sites, got ", count);
  grid.coordinates(keys.data(), count, static_cast<Index*>(args.reserve(count).data));
}

}  // namespace
}  // namespace paddle_ext::sparse_conv

template <>
void paddle_ext::run(const sparse_conv::OutputSites& args) {
  args.sites.typed([&](const auto* indices) { sparse_conv::output_sites(args, indices); });
}
