// Regroups a table's ids by row, so that each row has one owner and no sum needs an atomic.
#pragma once

#include <vector>

#include "core/cpu/memory.h"
#include "core/cpu/threads.h"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {

// One id of the batch: the row that it reads, its bag, and its place among the ids.
struct Use {
  uint32_t row, sample, position;
};

// A group takes this many uses and the rest of the last one's row, so that its gradients stay in cache.
constexpr int64_t kGroupUses = 512;

// A task: whole rows in ascending order, each with its uses in the order of their positions.
struct RowGroup {
  const Use *begin, *end;
  int64_t rows, rows_before;  // Distinct rows here, and in earlier groups.
};

// Throws unless each of the table's ids is padding or in [0, rows).
void check_ids(const Bags& bags, int64_t table, int64_t rows);

struct UsesByRow {
  // Leaves out padding. The ids must have been checked.
  UsesByRow(const Bags& bags, int64_t table, int64_t rows);

  std::vector<RowGroup> groups;
  int64_t touched_rows = 0;

 private:
  Buffer<Use> uses_;
};

// Calls body(table). Tables with few ids run side by side, each within one core's cache; the others run in
// turn, so that their own loops get all the threads. Last comes first, as the lookup left its rows in cache.
template <class Body>
void for_tables(const Bags& bags, const Body& body) {
  const auto is_small = [&, limit = bags.size / (2 * num_threads())](int64_t table) {
    return bags.offsets[(table + 1) * bags.batch] - bags.offsets[table * bags.batch] < limit;
  };
  parallel_for(bags.tables, [&](int64_t from_end) {
    if (is_small(bags.tables - 1 - from_end)) body(bags.tables - 1 - from_end);
  });
  for (int64_t table = 0; table < bags.tables; ++table) {
    if (!is_small(table)) body(table);
  }
}

}  // namespace paddle_ext::embedding_bag
