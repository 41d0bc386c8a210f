// Sums the uses of each row, in a time that does not depend on how popular a row is.
//
// The uses are sorted by row. They are first listed table after table and the sort is stable, so the uses of
// one table's row come together. A thread sums 16 bytes of columns over a chunk of them, and finishes each
// row that lies inside the chunk. The first and last rows may go on in other chunks, so their sums become two
// entries of a list that is kChunk / 2 times shorter, which the next launch takes in the same way.
#pragma once

#include <algorithm>

#include "embedding_bag/cuda_uses.cuh"

namespace paddle_ext::embedding_bag {

constexpr int kChunk = 32, kInFlight = 4;
// The last level is one chunk. Their number is fixed, so that a call's launches do not grow with its ids.
constexpr int kLevels = 5;

// The table row whose gradient an entry adds to.
struct alignas(16) Owner {
  uint32_t row, table;
  uint32_t head, uses;  // The place of the first use in sorted order, and how many there are.

  __device__ bool is(const Owner& other) const { return row == other.row && table == other.table; }
};

// The uses in sorted order.
template <class S>
struct Sorted {
  __device__ uint32_t bag(int64_t i) const { return by_position ? bags[sources[i]] : sources[i]; }
  __device__ Owner owner(int64_t i) const {
    return {rows[i], uint32_t(view.features[view.feature_of(bag(i))].table), uint32_t(i), 1};
  }

  // Whether use i is the first of a row that is to be written.
  __device__ bool leads(int64_t i) const {
    return i < view.bags.size && !*bad && rows[i] != unused && (i == 0 || !owner(i).is(owner(i - 1)));
  }

  View<S> view;
  const uint32_t *rows, *sources, *bags, *bad;
  uint32_t unused;
  bool by_position;  // Whether `sources` holds positions. If nothing needs them, it holds bags.
};

// How far each feature's uses must move to be listed table after table. With bad offsets, none moves.
template <class S>
PADDLE_EXT_KERNEL find_shifts(View<S> view, const uint32_t* bad, int64_t* shifts) {
  const int64_t own = cuda::item(), batch = view.bags.batch;
  if (own >= view.bags.features) return;
  const int32_t table = view.features[own].table;
  int64_t first = 0;
  for (int64_t f = 0; !*bad && f < view.bags.features; ++f) {
    const int32_t other = view.features[f].table;
    if (other < table || (other == table && f < own))
      first += view.offset((f + 1) * batch) - view.offset(f * batch);
  }
  shifts[own] = *bad ? 0 : first - view.offset(own * batch);
}

template <class S>
PADDLE_EXT_KERNEL shift_uses(View<S> view, const int64_t* shifts, const uint32_t* bags, const uint32_t* rows,
                             const uint32_t* sources, uint32_t* shifted_rows, uint32_t* shifted_sources) {
  const int64_t i = cuda::item();
  if (i >= view.bags.size) return;
  const int64_t place = i + shifts[view.feature_of(bags[i])];
  shifted_rows[place] = rows[i];
  shifted_sources[place] = sources[i];
}

template <class S>
class SortedUses {
  const cuda::Array<uint32_t> rows_, sources_;

 public:
  SortedUses(const Problem<S>& p, bool by_position, const cuda::Stream& stream)
      : rows_(p.bags.size, stream),
        sources_(p.bags.size, stream),
        prepared(p, stream),
        uses(p, prepared.view, by_position, stream),
        sorted{prepared.view, rows_.data,  sources_.data, uses.bags.data,
               uses.bad(),    uses.unused, by_position} {
    const auto by_table = [](const Feature<S>& a, const Feature<S>& b) { return a.table < b.table; };
    const int64_t size = p.bags.size,
                  moved = std::is_sorted(p.features.begin(), p.features.end(), by_table) ? 0 : size;
    const cuda::Array<uint32_t> shifted(2 * moved, stream);
    const uint32_t *rows = uses.rows.data, *sources = by_position ? uses.positions.data : uses.bags.data;
    if (moved) {
      const cuda::Array<int64_t> shifts(p.bags.features, stream);
      cuda::launch_items(find_shifts<S>, p.bags.features, stream, prepared.view, uses.bad(), shifts.data);
      cuda::launch_items(shift_uses<S>, size, stream, prepared.view, shifts.data, uses.bags.data, rows,
                         sources, shifted.data, shifted.data + size);
      rows = shifted.data;
      sources = shifted.data + size;
    }
    cuda::sort_pairs(rows, rows_.data, sources, sources_.data, size, bit_width(uses.unused | 1), stream);
  }

  const Prepared<S> prepared;
  const Uses uses;
  const Sorted<S> sorted;
};

// The first level's entries.
template <class S, int kCount>
struct UseEntries {
  using T = Wide<S>;
  struct Loaded {
    Owner owner;
    Packet<S, kCount> grad;
    T factor;
  };

  __device__ Loaded load(int64_t i, int64_t column) const {
    const View<S>& view = sorted.view;
    const uint32_t source = sorted.sources[i], bag = sorted.bag(i);
    const int64_t index = view.feature_of(bag);
    const Feature<S> feature = view.features[index];
    Loaded entry{
        {sorted.rows[i], uint32_t(feature.table), uint32_t(i), 1}, {}, factors ? factors[bag] : scale};
    if (view.weights) entry.factor *= view.weights[source];
    if (column >= feature.dim) return entry;
    const int64_t at = (bag - index * view.bags.batch) * view.width + feature.column + column;
    entry.grad = cuda::load_stored<kCount>(out_grad + at);
    if (feature.picks_winners()) {
      const auto won = cuda::load_stored<kCount>(winners + at);
      for (int c = 0; c < kCount; ++c)
        entry.grad.at[c] = uint32_t(won.at[c]) == source ? entry.grad.at[c] : S{};
    }
    return entry;
  }

  Sorted<S> sorted;
  const S* out_grad;
  const int32_t* winners;
  const T* factors;  // By bag, or null if all are `scale`.
  T scale;
};

// The entries of a later level, which are the partial sums of the level before.
template <class T, int kCount>
struct ShareEntries {
  struct Loaded {
    Owner owner;
    Packet<T, kCount> grad;
    T factor;
  };

  __device__ Loaded load(int64_t i, int64_t column) const {
    return {owners[i], cuda::load_stored<kCount>(sums + i * widest + column), 1};
  }

  Owner* owners;
  T* sums;
  int64_t widest;
};

// Calls finish(owner, column, sum) for each row that is complete, also past its table's columns.
// `next` has no owners at the last level.
template <int kCount, class Entries, class S, class Finish>
PADDLE_EXT_KERNEL_OF(cuda::kFewThreads, sizeof(S) == 4 ? 5 : 3)
sum_chunks(Entries entries, int64_t count, ShareEntries<Wide<S>, kCount> next, Sorted<S> sorted,
           bool by_frequency, Finish finish) {
  const int64_t item = cuda::item<cuda::kFewThreads>(), packets = next.widest / kCount;
  const int64_t chunk = cuda::quotient(item, packets), column = (item - chunk * packets) * kCount;
  const int64_t length = next.owners ? kChunk : count, begin = chunk * length,
                end = lesser(count, begin + length);
  if (begin >= count || *sorted.bad) return;
  Owner current{};
  Packet<Wide<S>, kCount> sum{};
  bool is_first = next.owners;
  const auto pass_on = [&](int64_t slot) {
    if (column == 0) next.owners[slot] = current;
    cuda::store(next.sums + slot * next.widest + column, sum);
  };
  const auto complete = [&] {
    if (current.row == sorted.unused) return;
    for (int c = 0; by_frequency && c < kCount; ++c) sum.at[c] /= current.uses;
    finish(current, column, sum);
  };
  for (int64_t first = begin; first < end; first += kInFlight) {
    typename Entries::Loaded loaded[kInFlight];
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kInFlight; ++j) loaded[j] = entries.load(lesser(first + j, end - 1), column);
    // The loaded entries shift towards the front, so that the compiler emits `finish` only once.
    for (int64_t i = first; i < lesser(end, first + kInFlight); ++i) {
      const typename Entries::Loaded entry = loaded[0];
      PADDLE_EXT_DEVICE_UNROLL
      for (int j = 1; j < kInFlight; ++j) loaded[j - 1] = loaded[j];
      if (i > begin && entry.owner.is(current)) {
        current.uses += entry.owner.uses;
      } else {
        if (i > begin && is_first) pass_on(2 * chunk);
        if (i > begin && !is_first) complete();
        is_first &= i == begin;
        current = entry.owner;
        sum = {};
      }
      const auto grad = cuda::widened(entry.grad);
      PADDLE_EXT_DEVICE_UNROLL
      for (int c = 0; c < kCount; ++c) sum.at[c] = std::fma(entry.factor, grad.at[c], sum.at[c]);
    }
  }
  if (!next.owners) return complete();
  if (is_first) {  // The chunk is all one row's, and its second entry adds nothing.
    pass_on(2 * chunk);
    current.uses = 0;
    sum = {};
  }
  pass_on(2 * chunk + 1);
}

template <int kCount, class S, class Finish>
void sum_by_row(const Upstream<S>& upstream, const Sorted<S>& sorted, const Finish& finish,
                const cuda::Stream& stream) {
  using T = Wide<S>;
  using Shares = ShareEntries<T, kCount>;
  const View<S>& view = sorted.view;
  const cuda::Array<T> factors(upstream.problem.any(&Pooling::divides) ? view.bags.count() : 0, stream);
  if (factors.data) total_all_bags<S>(view, nullptr, nullptr, upstream.scale, factors.data, stream);
  const auto level = [&](auto entries, int64_t count, Shares next) {
    const int64_t chunks = next.owners ? ceil_div(count, kChunk) : 1;
    cuda::launch_items<cuda::kFewThreads>(sum_chunks<kCount, decltype(entries), S, Finish>,
                                          chunks * (view.widest / kCount), stream, entries, count, next,
                                          sorted, upstream.scale_by_frequency, finish);
  };
  // Two lists take turns.
  int64_t count = 2 * ceil_div(view.bags.size, kChunk);
  const int64_t capacity = count + 2 * ceil_div(count, kChunk);
  const cuda::Array<Owner> owners(capacity, stream);
  const cuda::Array<T> sums(capacity * view.widest, stream);
  Shares full{owners.data, sums.data, view.widest},
      spare{owners.data + count, sums.data + count * view.widest, view.widest};
  level(UseEntries<S, kCount>{sorted, upstream.out_grad, upstream.winners, factors.data, T(upstream.scale)},
        view.bags.size, full);
  for (int done = 1; done < kLevels - 1; ++done) {
    level(full, count, spare);
    std::swap(full, spare);
    count = 2 * ceil_div(count, kChunk);
  }
  level(full, count, Shares{nullptr, nullptr, view.widest});
}

template <class S>
bool needs_positions(const Upstream<S>& upstream) {
  return upstream.problem.weights || upstream.winners;
}

}  // namespace paddle_ext::embedding_bag
