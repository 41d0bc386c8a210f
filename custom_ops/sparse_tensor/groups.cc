#include <algorithm>
#include <numeric>

#include "sparse_tensor/sparse_tensor.h"

namespace paddle_ext::sparse_tensor {

Groups::Groups(Buffer<int64_t> keys, int64_t outside, bool sort_sites) : sorted_(std::move(keys), outside) {
  const int64_t* key = sorted_.keys.data();
  grouped_rows = std::lower_bound(key, key + sorted_.size(), outside) - key;
  count = grouped_rows;
  if (rows_in_order()) return;

  run_starts_ = Buffer<int32_t>(grouped_rows + 1);
  count = 0;
  for (int64_t i = 0; i < grouped_rows; ++i) {
    run_starts_[count] = i;
    count += i == 0 || key[i] != key[i - 1];
  }
  run_starts_[count] = grouped_rows;
  if (sort_sites) return;

  // Put each run at its first row, then close the gaps.
  run_of_group_ = Buffer<int32_t>(sorted_.size());
  int32_t *const begin = run_of_group_.data(), *const end = begin + sorted_.size();
  std::fill(begin, end, -1);
  for (int64_t run = 0; run < count; ++run) begin[sorted_.rows[run_starts_[run]]] = run;
  std::fill(std::remove(begin, end, -1), end, -1);
}

void Groups::write(int64_t* group_of, int64_t* members, int64_t* offsets) const {
  const auto run_of = [&](int64_t group) { return run_of_group_.size() ? run_of_group_[group] : group; };
  for (int64_t i = grouped_rows; i < sorted_.size(); ++i) group_of[sorted_.row(i)] = -1;
  offsets[0] = 0;
  if (rows_in_order()) {
    return parallel_blocks(count, kTaskElements / 2, [=](int64_t begin, int64_t end) {
      for (int64_t* array : {group_of, members}) std::iota(array + begin, array + end, begin);
      std::iota(offsets + begin + 1, offsets + end + 1, begin + 1);
    });
  }
  int64_t next = 0;
  for (int64_t group = 0; group < count; ++group) {
    for (int64_t i = run_starts_[run_of(group)]; i < run_starts_[run_of(group) + 1]; ++i) {
      const int64_t row = sorted_.rows[i];
      members[next++] = row;
      group_of[row] = group;
    }
    offsets[group + 1] = next;
  }
}

}  // namespace paddle_ext::sparse_tensor
