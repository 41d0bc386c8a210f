// Regroups a table's ids by row, so that each row has one owner and no sum needs an atomic.
#pragma once

#include <vector>

#include "core/cpu/memory.h"
#include "core/cpu/threads.h"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {

// One id of the batch: the row that it reads, its bag among the table's, and its place among the ids.
struct Use {
  uint32_t row, bag, position;
};

// A group takes this many uses and the rest of the last one's row, so that its gradients stay in cache.
constexpr int64_t kGroupUses = 512;

// A task: whole rows in ascending order, each with its uses in the order of their positions.
struct RowGroup {
  const Use *begin, *end;
  int64_t rows, rows_before;  // Distinct rows here, and in earlier groups.
};

// Throws unless each of the feature's ids is padding or in [0, rows).
void check_ids(const Bags& bags, int64_t feature, Pooling pooling, int64_t rows, int64_t table);

// The features that read one table, and how many ids they have.
struct Readers {
  std::vector<int64_t> features;
  int64_t uses = 0;
  int64_t padding = kNoPadding;
};

template <class S>
std::vector<Readers> readers_by_table(const Problem<S>& p) {
  std::vector<Readers> readers(p.tables.size());
  for (int64_t f = 0; f < p.bags.features; ++f) {
    Readers& own = readers[p.features[f].table];
    own.features.push_back(f);
    own.uses += p.bags.offsets[(f + 1) * p.bags.batch] - p.bags.offsets[f * p.bags.batch];
    own.padding = p.features[f].padding;
  }
  return readers;
}

struct UsesByRow {
  // Leaves out padding. The ids must have been checked.
  UsesByRow(const Bags& bags, const Readers& readers, int64_t rows);

  std::vector<RowGroup> groups;
  int64_t touched_rows = 0;

 private:
  Buffer<Use> uses_;
};

// Calls body(table). Tables with few ids run side by side, each within one core's cache; the others run in
// turn, so that their own loops get all the threads. Last comes first, as the lookup left its rows in cache.
template <class Body>
void for_tables(const Bags& bags, const std::vector<Readers>& readers, const Body& body) {
  const int64_t tables = readers.size(), small = bags.size / (2 * num_threads());
  parallel_for(tables, [&](int64_t from_end) {
    if (readers[tables - 1 - from_end].uses < small) body(tables - 1 - from_end);
  });
  for (int64_t table = 0; table < tables; ++table) {
    if (readers[table].uses >= small) body(table);
  }
}

}  // namespace paddle_ext::embedding_bag
