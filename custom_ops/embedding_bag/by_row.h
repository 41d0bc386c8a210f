// Regroups ids by table row, so that each row has one owner and no sum needs an atomic.
#pragma once

#include <vector>

#include "core/memory.h"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {

struct Use {
  uint32_t row, position;
};

// A task: whole rows of one table, in ascending order, each with its uses in the order of their positions.
struct RowGroup {
  int64_t table;
  const Use *begin, *end;
  int64_t rows, rows_before;  // Distinct rows here, and in the table's earlier groups.
};

struct UsesByRow {
  // Leaves out padding. Throws on a bad id.
  UsesByRow(const Bags& bags, const std::vector<int64_t>& table_rows);

  std::vector<RowGroup> groups;
  std::vector<int64_t> touched_rows;  // By table.

 private:
  std::vector<Buffer<Use>> uses_;
};

}  // namespace paddle_ext::embedding_bag
