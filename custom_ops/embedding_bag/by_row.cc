#include "embedding_bag/by_row.h"

#include <algorithm>

#include "core/sort.h"

namespace paddle_ext::embedding_bag {
namespace {

// A group's gradients stay in the second cache until they are used.
constexpr int64_t kGroupUses = 512;

Buffer<Use> sorted_uses(const Bags& bags, int64_t table, int64_t rows) {
  const int64_t first = bags.offsets[table * bags.batch];
  Buffer<Use> uses(bags.offsets[(table + 1) * bags.batch] - first);
  parallel_blocks(uses.size(), kTaskElements, [&, to = uses.data()](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t id = bags.ids[first + i];
      const bool padding = bags.pads(id);
      if (!padding && !within(id, rows)) fail_id(bags, table, first + i, id, rows);
      to[i] = {uint32_t(padding ? rows : id), uint32_t(first + i)};  // Padding sorts last.
    }
  });
  radix_sort(uses, rows, [](const Use& use) { return use.row; });
  return uses;
}

}  // namespace

UsesByRow::UsesByRow(const Bags& bags, const std::vector<int64_t>& table_rows)
    : touched_rows(bags.tables), uses_(bags.tables) {
  std::vector<std::vector<RowGroup>> by_table(bags.tables);
  parallel_for(bags.tables, [&](int64_t table) {
    const Buffer<Use>& uses = uses_[table] = sorted_uses(bags, table, table_rows[table]);
    const Use* const last = std::partition_point(uses.data(), uses.data() + uses.size(),
                                                 [&](const Use& use) { return use.row < table_rows[table]; });
    for (const Use *begin = uses.data(), *end; begin < last; begin = end) {
      const int64_t least = lesser(kGroupUses, last - begin);
      int64_t rows = 1;
      for (int64_t i = 1; i < least; ++i) rows += begin[i].row != begin[i - 1].row;
      for (end = begin + least; end < last && end->row == end[-1].row;) ++end;
      by_table[table].push_back({table, begin, end, rows, touched_rows[table]});
      touched_rows[table] += rows;
    }
  });
  for (const auto& some : by_table) groups.insert(groups.end(), some.begin(), some.end());
}

}  // namespace paddle_ext::embedding_bag
