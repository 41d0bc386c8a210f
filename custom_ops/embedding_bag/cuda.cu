// A thread owns a packet of columns: of one bag going forward, and of a chunk of sorted ids going backward.
#include "core/cuda_kernel.cuh"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {
namespace {

using cuda::Packet;

// One table's part of a problem, as the kernels see it.
template <class S>
struct View {
  // False for padding, and for a bad id, which is recorded.
  PADDLE_EXT_ANYWHERE bool reads(int64_t position) const {
    const int64_t id = bags.ids[position];
    if (bags.pads(id)) return false;
    if (!within(id, table.rows)) cuda::lower_to(first_bad, position);
    return within(id, table.rows);
  }

  // The sample whose bag holds a position.
  PADDLE_EXT_ANYWHERE int64_t sample_of(int64_t position) const {
    int64_t low = 0, high = bags.batch;
    while (high - low > 1) (bags.offsets[(low + high) / 2] <= position ? low : high) = (low + high) / 2;
    return low;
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
struct Lookup {
  using T = Wide<S>;

  PADDLE_EXT_ANYWHERE void operator()(int64_t item) const {
    const int64_t packets = view.table.dim / kCount, bag = item / packets, column = item % packets * kCount;
    const int64_t at = bag * view.width + view.table.column + column;
    cuda::store(out + at, view.bags.picks_winners() ? pick(bag, column, at) : sum(bag, column));
  }

  PADDLE_EXT_ANYWHERE Packet<T, kCount> row(int64_t position, int64_t column) const {
    return cuda::load<kCount>(view.table.data + view.bags.ids[position] * view.table.dim + column);
  }

  PADDLE_EXT_ANYWHERE Packet<T, kCount> sum(int64_t bag, int64_t column) const {
    constexpr int kInFlight = 4, kRun = 1024;  // Long sums go in runs, as on the CPU.
    Packet<T, kCount> total{};
    for (int64_t first = view.bags.offsets[bag], end = view.bags.offsets[bag + 1]; first < end;
         first += kRun) {
      Packet<T, kCount> run{};
      for (int64_t i = first; i < lesser(end, first + kRun); i += kInFlight) {
        Packet<T, kCount> rows[kInFlight] = {};
        T factors[kInFlight] = {};
        PADDLE_EXT_DEVICE_UNROLL
        for (int j = 0; j < kInFlight; ++j) {
          if (i + j < end && view.reads(i + j))
            rows[j] = row(i + j, column), factors[j] = view.weights ? view.weights[i + j] : 1;
        }
        PADDLE_EXT_DEVICE_UNROLL
        for (int j = 0; j < kInFlight * kCount; ++j) {
          run.at[j % kCount] =
              std::fma(factors[j / kCount], rows[j / kCount].at[j % kCount], run.at[j % kCount]);
        }
      }
      for (int c = 0; c < kCount; ++c) total.at[c] += run.at[c];
    }
    const T by = divisor(view.bags, view.weights, bag);
    for (T& value : total.at) value = by == 0 ? 0 : value / by;
    return total;
  }

  PADDLE_EXT_ANYWHERE Packet<T, kCount> pick(int64_t bag, int64_t column, int64_t at) const {
    const T sign = view.bags.mode == Mode::kMax ? 1 : -1;
    Packet<T, kCount> best{};
    Packet<int32_t, kCount> winner;
    for (int32_t& position : winner.at) position = -1;
    for (int64_t i = view.bags.offsets[bag], end = view.bags.offsets[bag + 1]; i < end; ++i) {
      if (!view.reads(i)) continue;
      const auto values = row(i, column);
      for (int c = 0; c < kCount; ++c) {
        const bool wins =
            winner.at[c] < 0 || (best.at[c] == best.at[c] && !(sign * values.at[c] <= sign * best.at[c]));
        if (wins) best.at[c] = values.at[c], winner.at[c] = i;
      }
    }
    if (winners) *reinterpret_cast<Packet<int32_t, kCount>*>(winners + at) = winner;
    return best;
  }

  View<S> view;
  S* out;
  int32_t* winners;
};

// dots[i] = out_grad . row(ids[i]). A team of threads shares each id's columns.
template <int kCount, class S>
struct Dots {
  static constexpr int kPhases = 2, kTeam = 16;
  using Shared = Wide<S>[cuda::kThreads];

  PADDLE_EXT_ANYWHERE void operator()(int phase, int64_t block, int thread, Shared& shared) const {
    const int64_t position = (block * cuda::kThreads + thread) / kTeam;
    if (position < view.bags.offsets[0] || position >= view.bags.offsets[view.bags.batch]) return;
    Wide<S> dot = 0;
    if (phase == 0) {
      const S* grad = out_grad + view.sample_of(position) * view.width + view.table.column;
      const int64_t dim = view.reads(position) ? view.table.dim : 0;
      for (int64_t column = thread % kTeam * kCount; column < dim; column += kTeam * kCount) {
        const auto row = cuda::load<kCount>(view.table.data + view.bags.ids[position] * dim + column),
                   g = cuda::load<kCount>(grad + column);
        for (int c = 0; c < kCount; ++c) dot = std::fma(row.at[c], g.at[c], dot);
      }
      shared[thread] = dot;
    } else if (thread % kTeam == 0) {
      for (int i = 0; i < kTeam; ++i) dot += shared[thread + i];
      dots[position] = dot;
    }
  }

  View<S> view;
  const S* out_grad;
  Wide<S>* dots;
};

template <class S>
struct ThroughDivisor {
  PADDLE_EXT_ANYWHERE void operator()(int64_t bag) const {
    dots_to_weight_grads(view.bags, view.weights, bag, dots);
  }
  View<S> view;
  Wide<S>* dots;
};

template <class S>
struct BagFactors {
  PADDLE_EXT_ANYWHERE void operator()(int64_t bag) const {
    const Wide<S> by = divisor(view.bags, view.weights, bag);
    factors[bag] = by == 0 ? 0 : scale / by;
  }
  View<S> view;
  double scale;
  Wide<S>* factors;
};

// What is not read gets the key `rows`, and so sorts last.
template <class S>
struct Keys {
  PADDLE_EXT_ANYWHERE void operator()(int64_t i) const {
    keys[i] = view.reads(i) ? view.bags.ids[i] : view.table.rows, positions[i] = i,
    samples[i] = view.sample_of(i);
  }
  View<S> view;
  uint32_t *keys, *positions, *samples;
};

// A popular row's uses span many chunks. The first launch sums each chunk's share of a row that began
// earlier; in the second, the chunk where a row begins sums its own share and then those, in order.
constexpr int64_t kChunk = 16;

template <int kCount, class S>
struct RowSums {
  using T = Wide<S>;

  PADDLE_EXT_ANYWHERE void operator()(int64_t item) const {
    const int64_t dim = view.table.dim, size = view.bags.size, chunk = item / (dim / kCount),
                  column = item % (dim / kCount) * kCount;
    const int64_t end = lesser(size, (chunk + 1) * kChunk);
    int64_t i = chunk * kChunk;
    const bool continues = i > 0 && rows[i] == rows[i - 1];
    if (!table_grad) {
      if (continues && rows[i] < view.table.rows)
        cuda::store(shares + chunk * dim + column, sum_row(i, end, column));
      return;
    }
    while (continues && i < end && rows[i] == rows[chunk * kChunk]) ++i;
    while (i < end && rows[i] < view.table.rows) {
      const int64_t first = i, row = rows[i];
      auto sum = sum_row(i, end, column);
      int64_t last = i;
      for (; last < size && rows[last] == row; last += kChunk) {
        const auto share = cuda::load<kCount>(shares + last / kChunk * dim + column);
        for (int c = 0; c < kCount; ++c) sum.at[c] += share.at[c];
      }
      if (upstream.scale_by_frequency) {
        while (last > size || rows[last - 1] != row) --last;
        for (T& value : sum.at) value /= last - first;
      }
      cuda::store(table_grad + row * dim + column, sum);
    }
  }

  // Sums the uses of rows[i] before `end`, and moves i past them.
  PADDLE_EXT_ANYWHERE Packet<T, kCount> sum_row(int64_t& i, int64_t end, int64_t column) const {
    Packet<T, kCount> sum{};
    for (const uint32_t row = rows[i]; i < end && rows[i] == row; ++i) {
      const int64_t position = positions[i], sample = samples[position], at = sample * view.width + column;
      const T factor = factors[sample] * (view.weights ? view.weights[position] : 1);
      const auto grad = cuda::load<kCount>(upstream.out_grad + at);
      for (int c = 0; c < kCount; ++c) {
        if (!upstream.winners || upstream.winners[at + c] == position)
          sum.at[c] = std::fma(factor, grad.at[c], sum.at[c]);
      }
    }
    return sum;
  }

  View<S> view;
  Upstream<S> upstream;
  const uint32_t *rows, *positions, *samples;
  const T* factors;
  T* shares;
  S* table_grad;  // Null in the first launch.
};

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
      cuda::launch_items(Lookup<decltype(n)::value, S>{view, args.out, args.winners},
                         view.bags.batch * view.table.dim / n, stream);
    };
    with_packets(view, body, args.out, args.winners);
  });
}

template <class S>
void launch_kernels(const WeightsBackward<S>& args, void* stream) {
  for_views(args.problem, stream, [&](const View<S>& view) {
    const auto body = [&](auto n) {
      using Kernel = Dots<decltype(n)::value, S>;
      cuda::launch(Kernel{view, args.out_grad, args.weights_grad},
                   ceil_div(view.bags.size * Kernel::kTeam, cuda::kThreads), stream);
    };
    with_packets(view, body, args.out_grad);
    if (view.bags.mode != Mode::kSum)
      cuda::launch_items(ThroughDivisor<S>{view, args.weights_grad}, view.bags.batch, stream);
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
    cuda::launch_items(BagFactors<S>{view, args.upstream.scale, factors.data}, view.bags.batch, stream);
    cuda::launch_items(Keys<S>{view, keys.data, order.data, samples.data}, size, stream);
    cuda::sort_pairs(keys.data, rows.data, order.data, positions.data, size,
                     64 - __builtin_clzll(view.table.rows | 1), stream);
    const auto body = [&](auto n) {
      for (S* table_grad : {static_cast<S*>(nullptr), args.table_grad}) {
        cuda::launch_items(
            RowSums<decltype(n)::value, S>{view, args.upstream, rows.data, positions.data, samples.data,
                                           factors.data, shares.data, table_grad},
            chunks * dim / n, stream);
      }
    };
    with_packets(view, body, args.upstream.out_grad, args.table_grad);
  });
}

}  // namespace paddle_ext::embedding_bag

PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(embedding_bag::Forward);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(embedding_bag::WeightsBackward);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(embedding_bag::DenseBackward);
