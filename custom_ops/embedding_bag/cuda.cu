// A thread owns a packet of columns: of one bag going forward, and of a chunk of sorted ids going backward.
#include "core/cuda/kernel.cuh"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {
namespace {

using cuda::Packet;

// One table's part of a problem, as the kernels see it.
template <class S>
struct View {
  // False for padding, and for a bad id, which is recorded.
  __device__ bool reads(int64_t position) const {
    const int64_t id = bags.ids[position];
    if (bags.pads(id)) return false;
    if (!within(id, table.rows)) cuda::lower_to(first_bad, position);
    return within(id, table.rows);
  }

  // The sample whose bag holds a position.
  __device__ int64_t sample_of(int64_t position) const {
    int64_t low = 0, high = bags.batch;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      if (bags.offsets[middle] <= position) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  template <int kCount>
  __device__ Packet<Wide<S>, kCount> row(int64_t position, int64_t column) const {
    return cuda::load<kCount>(table.data + bags.ids[position] * table.dim + column);
  }

  Bags bags;  // With the offsets of this table alone.
  Table<S> table;
  const Wide<S>* weights;
  int64_t width;
  uint32_t* first_bad;
};

// Calls body(view) for each table. Then waits for the stream, to report the first bad id.
template <class S, class Body>
void for_views(const Problem<S>& p, void* stream, const Body& body) {
  constexpr uint32_t kNone = std::numeric_limits<uint32_t>::max();
  const cuda::Array<uint32_t> first_bad(std::vector<uint32_t>(p.bags.tables, kNone), stream);
  for (int64_t t = 0; t < p.bags.tables; ++t) {
    View<S> view{p.bags, p.tables[t], p.weights, p.width, first_bad.data + t};
    view.bags.offsets += t * p.bags.batch;
    body(view);
  }
  const std::vector<uint32_t> positions = first_bad.download();
  for (int64_t t = 0; t < p.bags.tables; ++t) {
    if (positions[t] == kNone) continue;
    int64_t id;
    cuda::copy(&id, p.bags.ids + positions[t], sizeof id, stream);
    cuda::synchronize(stream);
    fail_id(p.bags, t, positions[t], id, p.tables[t].rows);
  }
}

template <int kCount, class S>
__device__ Packet<Wide<S>, kCount> sum_bag(const View<S>& view, int64_t bag, int64_t column) {
  using T = Wide<S>;
  constexpr int kInFlight = 4, kRun = 1024;  // Long sums go in runs, as on the CPU.
  Packet<T, kCount> total{};
  for (int64_t first = view.bags.offsets[bag], end = view.bags.offsets[bag + 1]; first < end; first += kRun) {
    Packet<T, kCount> run{};
    for (int64_t i = first; i < lesser(end, first + kRun); i += kInFlight) {
      Packet<T, kCount> rows[kInFlight] = {};
      T factors[kInFlight] = {};
      PADDLE_EXT_DEVICE_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        if (i + j >= end || !view.reads(i + j)) continue;
        rows[j] = view.template row<kCount>(i + j, column);
        factors[j] = view.weights ? view.weights[i + j] : 1;
      }
      PADDLE_EXT_DEVICE_UNROLL
      for (int j = 0; j < kInFlight; ++j) {
        for (int c = 0; c < kCount; ++c) run.at[c] = std::fma(factors[j], rows[j].at[c], run.at[c]);
      }
    }
    for (int c = 0; c < kCount; ++c) total.at[c] += run.at[c];
  }
  const T by = divisor(view.bags, view.weights, bag);
  for (T& value : total.at) value = by == 0 ? 0 : value / by;
  return total;
}

// The first of tied values wins, and so does the first NaN.
template <int kCount, class S>
__device__ Packet<Wide<S>, kCount> pick_winners(const View<S>& view, int64_t bag, int64_t column,
                                                int32_t* winners) {
  using T = Wide<S>;
  const T sign = view.bags.mode == Mode::kMax ? 1 : -1;
  Packet<T, kCount> best{};
  Packet<int32_t, kCount> winner;
  for (int32_t& position : winner.at) position = -1;
  for (int64_t i = view.bags.offsets[bag], end = view.bags.offsets[bag + 1]; i < end; ++i) {
    if (!view.reads(i)) continue;
    const auto values = view.template row<kCount>(i, column);
    for (int c = 0; c < kCount; ++c) {
      const bool loses = std::isnan(best.at[c]) || sign * values.at[c] <= sign * best.at[c];
      if (winner.at[c] >= 0 && loses) continue;
      best.at[c] = values.at[c];
      winner.at[c] = i;
    }
  }
  if (winners) *reinterpret_cast<Packet<int32_t, kCount>*>(winners) = winner;
  return best;
}

template <int kCount, class S>
PADDLE_EXT_KERNEL look_up(View<S> view, S* out, int32_t* winners) {
  const int64_t packets = view.table.dim / kCount;
  const int64_t bag = cuda::item() / packets, column = cuda::item() % packets * kCount;
  if (bag >= view.bags.batch) return;
  const int64_t at = bag * view.width + view.table.column + column;
  if (view.bags.picks_winners()) {
    cuda::store(out + at, pick_winners<kCount>(view, bag, column, winners ? winners + at : nullptr));
  } else {
    cuda::store(out + at, sum_bag<kCount>(view, bag, column));
  }
}

// The lanes that share an id's columns.
constexpr int kDotTeam = 16;

// dots[i] = out_grad . row(ids[i]).
template <int kCount, class S>
PADDLE_EXT_KERNEL dot_rows(View<S> view, const S* out_grad, Wide<S>* dots) {
  const int64_t position = cuda::item() / kDotTeam;
  const int member = threadIdx.x % kDotTeam;
  const bool in_table = position >= view.bags.offsets[0] && position < view.bags.offsets[view.bags.batch];
  Wide<S> dot = 0;
  if (in_table && view.reads(position)) {
    const S* grad = out_grad + view.sample_of(position) * view.width + view.table.column;
    for (int64_t column = member * kCount; column < view.table.dim; column += kDotTeam * kCount) {
      const auto row = view.template row<kCount>(position, column), g = cuda::load<kCount>(grad + column);
      for (int c = 0; c < kCount; ++c) dot = std::fma(row.at[c], g.at[c], dot);
    }
  }
  dot = cuda::reduce_team<kDotTeam>(dot);
  if (in_table && member == 0) dots[position] = dot;
}

template <class S>
PADDLE_EXT_KERNEL through_divisors(View<S> view, Wide<S>* dots) {
  if (cuda::item() < view.bags.batch) dots_to_weight_grads(view.bags, view.weights, cuda::item(), dots);
}

template <class S>
PADDLE_EXT_KERNEL bag_factors(View<S> view, double scale, Wide<S>* factors) {
  const int64_t bag = cuda::item();
  if (bag >= view.bags.batch) return;
  const Wide<S> by = divisor(view.bags, view.weights, bag);
  factors[bag] = by == 0 ? 0 : scale / by;
}

// What is not read gets the key `rows`, and so sorts last.
template <class S>
PADDLE_EXT_KERNEL list_uses(View<S> view, uint32_t* keys, uint32_t* positions, uint32_t* samples) {
  const int64_t i = cuda::item();
  if (i >= view.bags.size) return;
  keys[i] = view.reads(i) ? view.bags.ids[i] : view.table.rows;
  positions[i] = i;
  samples[i] = view.sample_of(i);
}

// A popular row's uses span many chunks. The first launch sums each chunk's share of a row that began
// earlier; in the second, the chunk where a row begins sums its own share and then those, in order.
constexpr int64_t kChunk = 16;

template <class S>
struct SortedUses {
  // Sums the uses of rows[i] before `end`, and moves i past them.
  template <int kCount>
  __device__ Packet<Wide<S>, kCount> sum_row(int64_t& i, int64_t end, int64_t column) const {
    Packet<Wide<S>, kCount> sum{};
    for (const uint32_t row = rows[i]; i < end && rows[i] == row; ++i) {
      const int64_t position = positions[i], sample = samples[position], at = sample * view.width + column;
      const Wide<S> factor = factors[sample] * (view.weights ? view.weights[position] : 1);
      const auto grad = cuda::load<kCount>(upstream.out_grad + at);
      for (int c = 0; c < kCount; ++c) {
        if (upstream.winners && upstream.winners[at + c] != position) continue;
        sum.at[c] = std::fma(factor, grad.at[c], sum.at[c]);
      }
    }
    return sum;
  }

  __device__ bool continues_a_row(int64_t i) const { return i > 0 && rows[i] == rows[i - 1]; }

  View<S> view;
  Upstream<S> upstream;
  const uint32_t *rows, *positions, *samples;
  const Wide<S>* factors;
};

template <int kCount, class S>
PADDLE_EXT_KERNEL sum_shares(SortedUses<S> uses, Wide<S>* shares) {
  const int64_t dim = uses.view.table.dim, size = uses.view.bags.size;
  const int64_t chunk = cuda::item() / (dim / kCount), column = cuda::item() % (dim / kCount) * kCount;
  int64_t i = chunk * kChunk;
  if (i >= size || !uses.continues_a_row(i) || uses.rows[i] >= uses.view.table.rows) return;
  cuda::store(shares + chunk * dim + column,
              uses.template sum_row<kCount>(i, lesser(size, i + kChunk), column));
}

template <int kCount, class S>
PADDLE_EXT_KERNEL sum_rows(SortedUses<S> uses, const Wide<S>* shares, S* table_grad) {
  const int64_t dim = uses.view.table.dim, size = uses.view.bags.size;
  const int64_t chunk = cuda::item() / (dim / kCount), column = cuda::item() % (dim / kCount) * kCount;
  const int64_t end = lesser(size, (chunk + 1) * kChunk);
  int64_t i = chunk * kChunk;
  while (i < end && uses.continues_a_row(i)) ++i;
  while (i < end && uses.rows[i] < uses.view.table.rows) {
    const int64_t first = i, row = uses.rows[i];
    auto sum = uses.template sum_row<kCount>(i, end, column);
    double later_shares[kCount] = {};  // There may be millions.
    int64_t last = i;
    for (; last < size && uses.rows[last] == row; last += kChunk) {
      const auto share = cuda::load<kCount>(shares + last / kChunk * dim + column);
      for (int c = 0; c < kCount; ++c) later_shares[c] += share.at[c];
    }
    for (int c = 0; c < kCount; ++c) sum.at[c] += later_shares[c];
    if (uses.upstream.scale_by_frequency) {
      while (last > size || uses.rows[last - 1] != row) --last;
      for (auto& value : sum.at) value /= last - first;
    }
    cuda::store(table_grad + row * dim + column, sum);
  }
}

template <class S, class Body, class... Pointees>
void with_packets(const View<S>& view, const Body& body, const Pointees*... pointers) {
  cuda::with_packets<Wide<S>>(view.table.dim | view.table.column | view.width, body, view.table.data,
                              pointers...);
}

}  // namespace

template <class S>
void launch_kernels(const Forward<S>& args, void* stream) {
  for_views(args.problem, stream, [&](const View<S>& view) {
    const auto body = [&](auto n) {
      cuda::launch_items(look_up<decltype(n)::value, S>, view.bags.batch * view.table.dim / n, stream, view,
                         args.out, args.winners);
    };
    with_packets(view, body, args.out, args.winners);
  });
}

template <class S>
void launch_kernels(const WeightsBackward<S>& args, void* stream) {
  for_views(args.problem, stream, [&](const View<S>& view) {
    const auto body = [&](auto n) {
      cuda::launch_items(dot_rows<decltype(n)::value, S>, view.bags.size * kDotTeam, stream, view,
                         args.out_grad, args.weights_grad);
    };
    with_packets(view, body, args.out_grad);
    if (view.bags.mode == Mode::kSum) return;
    cuda::launch_items(through_divisors<S>, view.bags.batch, stream, view, args.weights_grad);
  });
}

template <class S>
void launch_kernels(const DenseBackward<S>& args, void* stream) {
  for_views(args.upstream.problem, stream, [&](const View<S>& view) {
    const int64_t size = view.bags.size, chunks = ceil_div(size, kChunk), dim = view.table.dim;
    cuda::zero(args.table_grad, view.table.rows * dim * sizeof(S), stream);
    if (size == 0) return;
    const cuda::Array<uint32_t> keys(size, stream), order(size, stream), rows(size, stream),
        positions(size, stream), samples(size, stream);
    const cuda::Array<Wide<S>> factors(view.bags.batch, stream), shares(chunks * dim, stream);
    cuda::launch_items(bag_factors<S>, view.bags.batch, stream, view, args.upstream.scale, factors.data);
    cuda::launch_items(list_uses<S>, size, stream, view, keys.data, order.data, samples.data);
    cuda::sort_pairs(keys.data, rows.data, order.data, positions.data, size,
                     64 - __builtin_clzll(view.table.rows | 1), stream);
    const SortedUses<S> uses{view, args.upstream, rows.data, positions.data, samples.data, factors.data};
    const auto body = [&](auto n) {
      constexpr int kCount = decltype(n)::value;
      cuda::launch_items(sum_shares<kCount, S>, chunks * dim / kCount, stream, uses, shares.data);
      cuda::launch_items(sum_rows<kCount, S>, chunks * dim / kCount, stream, uses, shares.data,
                         args.table_grad);
    };
    with_packets(view, body, args.upstream.out_grad, args.table_grad);
  });
}

}  // namespace paddle_ext::embedding_bag

PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(embedding_bag::Forward);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(embedding_bag::WeightsBackward);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(embedding_bag::DenseBackward);
