#include "embedding_bag/by_row.h"

#include <algorithm>

#include "core/cpu/sort.h"

namespace paddle_ext::embedding_bag {

void check_ids(const Bags& bags, int64_t feature, Pooling pooling, int64_t rows, int64_t table) {
  const int64_t *begin = bags.ids + bags.offsets[feature * bags.batch],
                *end = bags.ids + bags.offsets[(feature + 1) * bags.batch];
  const int64_t* bad =
      std::find_if(begin, end, [&](int64_t id) { return !within(id, rows) && !pooling.pads(id); });
  if (bad < end) fail_at(kBadId, bad - bags.ids, *bad, rows, bags.features > 1 ? table : -1);
}

UsesByRow::UsesByRow(const Bags& bags, const Readers& readers, int64_t rows) : uses_(readers.uses) {
  constexpr int64_t kBagsPerTask = 1024;
  std::vector<int64_t> firsts{0};
  for (int64_t f : readers.features)
    firsts.push_back(firsts.back() + bags.offsets[(f + 1) * bags.batch] - bags.offsets[f * bags.batch]);
  const int64_t tasks = ceil_div(bags.batch, kBagsPerTask);
  parallel_for(readers.features.size() * tasks, [&](int64_t task) {
    const int64_t reader = task / tasks, begin = task % tasks * kBagsPerTask,
                  end = lesser(bags.batch, begin + kBagsPerTask);
    const int64_t *ids = bags.ids, *offsets = bags.offsets + readers.features[reader] * bags.batch;
    const int64_t padding = readers.padding, first_bag = reader * bags.batch;
    Use* use = uses_.data() + firsts[reader] + offsets[begin] - offsets[0];
    for (int64_t sample = begin; sample < end; ++sample) {
      for (int64_t i = offsets[sample], stop = offsets[sample + 1]; i < stop; ++i) {
        const uint32_t row = ids[i] == padding ? rows : ids[i];  // Padding sorts last.
        *use++ = {row, uint32_t(first_bag + sample), uint32_t(i)};
      }
    }
  });
  radix_sort(uses_, rows, [](const Use& use) { return use.row; });

  const Use* const last = std::partition_point(uses_.data(), uses_.data() + uses_.size(),
                                               [&](const Use& use) { return use.row < rows; });
  for (const Use* begin = uses_.data(); begin < last; begin = groups.back().end) {
    const Use* full = begin + lesser(kGroupUses, last - begin);
    const uint32_t last_row = full[-1].row;
    const Use* end = std::partition_point(full, last, [=](const Use& use) { return use.row == last_row; });
    groups.push_back({begin, end, 1, 0});
  }
  parallel_blocks(groups.size(), 64, [&](int64_t begin, int64_t end) {
    for (RowGroup* group = &groups[begin]; group < groups.data() + end; ++group) {
      int64_t distinct = 1;
      for (const Use* use = group->begin + 1;
           use < group->begin + lesser(kGroupUses, group->end - group->begin); ++use) {
        distinct += use->row != use[-1].row;
      }
      group->rows = distinct;
    }
  });
  for (RowGroup& group : groups) {
    group.rows_before = touched_rows;
    touched_rows += group.rows;
  }
}

}  // namespace paddle_ext::embedding_bag
