// What the backward kernels start from. A use is one id of the batch. They report nothing, as the lookup has;
// but if anything was bad, they give no gradient and change no row.
#pragma once

#include "embedding_bag/cuda.cuh"

namespace paddle_ext::embedding_bag {

// The lanes that share one row's columns.
constexpr int kTeam = 8;

// What is not read gets the row `unused`, and so sorts last.
template <class S>
PADDLE_EXT_KERNEL list_uses(View<S> view, uint32_t unused, uint32_t* rows, uint32_t* bags,
                            uint32_t* positions, uint32_t* bad) {
  const int64_t i = cuda::item();
  if (view.bags.offsets && i <= view.bags.count() && !view.check_offset(i, {})) *bad = 1;
  if (i >= view.bags.size) return;
  const int64_t id = view.bags.ids[i], bag = view.bag_of(i);
  const Feature<S> feature = view.features[view.feature_of(bag)];
  const bool pads = feature.pads(id), exists = within(id, feature.rows);
  if (!pads && !exists) *bad = 1;
  rows[i] = exists && !pads ? id : unused;
  bags[i] = bag;
  if (positions) positions[i] = i;
}

// Each use's row and bag, by position. There must be at least one id and one bag.
struct Uses {
  template <class S>
  Uses(const Problem<S>& p, const View<S>& view, bool lists_positions, const cuda::Stream& stream)
      : rows(p.bags.size, stream),
        bags(p.bags.size, stream),
        positions(lists_positions ? p.bags.size : 0, stream),
        flags(1 + p.tables.size(), stream) {
    for (const Table<S>& table : p.tables) unused = greater(unused, table.rows);
    cuda::fill(flags.data, 0, (1 + p.tables.size()) * sizeof(uint32_t), stream);
    cuda::launch_items(list_uses<S>, greater(p.bags.size, p.bags.count() + 1), stream, view, unused,
                       rows.data, bags.data, positions.data, bad());
  }

  uint32_t* bad() const { return flags.data; }
  uint32_t* touched() const { return flags.data + 1; }  // By table, for an update to set.

  const cuda::Array<uint32_t> rows, bags, positions, flags;
  uint32_t unused = 0;
};

// Sums over a bag that is divided by something.
struct Totals {
  double mass, weighted_dots;
};

template <class S>
__device__ Totals totals_of(const View<S>& view, const Wide<S>* dots, int64_t bag, Range run) {
  const Pooling pooling = view.features[view.feature_of(bag)];
  return {mass_of(pooling, view.bags.ids, view.weights, run.begin, run.end),
          dots ? weighted_dots_of(pooling, view.bags.ids, view.weights, dots, run.begin, run.end) : 0};
}

template <class S>
PADDLE_EXT_KERNEL total_later_runs(View<S> view, const Wide<S>* dots, Totals* runs) {
  if (cuda::item() >= view.windows()) return;
  int64_t bag;
  const Range run = view.later_run(cuda::item(), bag);
  runs[cuda::item()] = totals_of(view, dots, bag, run);
}

// Writes each bag's totals, or else the factor `scale` / divisor.
template <class S>
PADDLE_EXT_KERNEL total_bags(View<S> view, const Wide<S>* dots, const Totals* runs, Totals* totals,
                             double scale, Wide<S>* factors) {
  const int64_t bag = cuda::item();
  if (bag >= view.bags.count()) return;
  const Range whole = view.range(bag);
  Totals sum = totals_of(view, dots, bag, {whole.begin, lesser(whole.end, whole.begin + kRun)});
  for (int64_t begin = whole.begin + kRun; begin < whole.end; begin += kRun) {
    sum.mass += runs[begin / kRun].mass;
    sum.weighted_dots += runs[begin / kRun].weighted_dots;
  }
  const Wide<S> by = divisor_of(view.features[view.feature_of(bag)].mode, sum.mass);
  if (totals) totals[bag] = sum;
  if (factors) factors[bag] = by == 0 ? 0 : scale / by;
}

template <class S>
void total_all_bags(const View<S>& view, const Wide<S>* dots, Totals* totals, double scale, Wide<S>* factors,
                    const cuda::Stream& stream) {
  const cuda::Array<Totals> runs(view.windows(), stream);
  cuda::launch_items(total_later_runs<S>, view.windows(), stream, view, dots, runs.data);
  cuda::launch_items(total_bags<S>, view.bags.count(), stream, view, dots, runs.data, totals, scale, factors);
}

}  // namespace paddle_ext::embedding_bag
