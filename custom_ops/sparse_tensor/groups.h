// Grouping a sparse tensor's rows: by site, by sample, and by a mask.
#pragma once

#include <functional>

#include "core/cpu/isa.h"
#include "core/sites.h"

namespace paddle_ext::sparse_tensor {

// That of the groups' first rows, or of their sites. A union is sorted, unless it is of two identical lists,
// which a graph cannot know before it runs. An intersection is a union without its groups of one row.
enum class Order { kFirst, kSorted, kUnion, kIntersection };

// Group g is at sites' row g, and holds the rows members[offsets[g], offsets[g + 1]), ascending.
struct Groups {
  Sites sites;
  int64_t* group_of;  // Each row's group, or -1.
  int64_t *members, *offsets;
};

// Rows that share a site form a group. A site outside the grid is dropped, or else throws.
struct GroupBySite {
  Sites given;
  std::vector<int64_t> shape;
  Order order;
  bool drop_outside;
  std::function<Groups(int64_t groups, int64_t members)> reserve;  // Its sites have the type of `given`.
};

// Sample b holds the rows members[offsets[b], offsets[b + 1]), ascending. Rows of no sample come last.
struct GroupBySample {
  Sites sites;
  int64_t batch;
  int64_t *members, *offsets;
  // For points grouped by their site's row. Only -1 may be in no group, and those points pad the last as -1.
  bool of_points = false;
};

[[noreturn]] inline void fail_row(int64_t point, int64_t row, int64_t count) {
  fail(Error::kIndex, "rows[", point, "] = ", row, " is outside [-1, ", count, ")");
}

struct Selection {
  Sites sites;
  int64_t* rows;
};

// The sites where `keep` holds, in order, and the row that each had.
struct Select {
  Sites given;
  int64_t axes;
  const bool* keep;
  std::function<Selection(int64_t count)> reserve;
};

}  // namespace paddle_ext::sparse_tensor

template <>
void paddle_ext::run(const sparse_tensor::GroupBySite& args);
template <>
void paddle_ext::run(const sparse_tensor::GroupBySample& args);
template <>
void paddle_ext::run(const sparse_tensor::Select& args);
