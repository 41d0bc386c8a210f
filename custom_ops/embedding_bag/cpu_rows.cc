// The CPU kernels that walk the touched rows: gradients, fused updates and max_norm.
#include <algorithm>
#include <cmath>
#include <optional>

#include "core/cpu/math.h"
#include "core/cpu/scratch.h"
#include "embedding_bag/by_row.h"
#include "embedding_bag/optimizers.h"
#include "embedding_bag/update.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace embedding_bag;

template <class S>
void check_all_ids(const Problem<S>& p) {
  parallel_for(p.bags.features, [&](int64_t f) {
    check_ids(p.bags, f, p.features[f], p.features[f].rows, p.features[f].table);
  });
}

// The gradients of one table's touched rows, a group at a time.
template <class S>
class RowGradients {
  using T = Wide<S>;

 public:
  RowGradients(const Upstream<S>& upstream, int64_t index, const Readers& readers)
      : table(upstream.problem.tables[index]),
        uses(upstream.problem.bags, readers, table.rows),
        upstream_(upstream),
        sources_(readers.features.size() * upstream.problem.bags.batch) {
    const Problem<S>& p = upstream.problem;
    for (size_t reader = 0; reader < readers.features.size(); ++reader) {
      const int64_t f = readers.features[reader];
      const Feature<S> feature = p.features[f];
      has_winners_ |= feature.picks_winners();
      parallel_blocks(p.bags.batch, 4096, [&](int64_t begin, int64_t end) {
        for (int64_t sample = begin; sample < end; ++sample) {
          const T by = divisor<T>(feature, p.bags, p.weights, f * p.bags.batch + sample);
          sources_[reader * p.bags.batch + sample] = {sample * p.width + feature.column,
                                                      by == 0 ? 0 : T(upstream.scale / by), feature.sums()};
        }
      });
    }
  }

  int64_t scratch_size() const { return lesser(kGroupUses, uses.touched_rows) * table.dim; }

  // Calls visit(group, rows, gradients), where `gradients` is [group.rows, dim]. If `visit` writes to those
  // rows of a `target` shaped like the table, they are fetched while their gradients are summed.
  template <class Visit>
  void for_each_group(ThreadScratch<T>& scratch, const S* target, const Visit& visit) const {
    // The bags' gradients are read in no order. If they fit in a core's cache, fetching them in order is
    // faster.
    const bool fits = sources_.size() * table.dim * sizeof(S) <= 1 << 20;
    for (int64_t bag = 0; fits && bag < sources_.size(); ++bag)
      prefetch_far(upstream_.out_grad, sources_[bag].first, table.dim);
    parallel_blocks(uses.groups.size(), 4, [&](int64_t begin, int64_t end) {
      uint32_t rows[kGroupUses];
      scratch.borrow([&](T* gradients) {
        for (int64_t index = begin; index < end; ++index) {
          compute(uses.groups[index], target, rows, gradients);
          visit(uses.groups[index], rows, gradients);
        }
      });
    });
  }

  const Table<S> table;
  const UsesByRow uses;

 private:
  void compute(const RowGroup& group, const S* target, uint32_t* rows, T* gradients) const {
    const int64_t dim = table.dim;
    // slots[i] is use i's row in the group. The last row may have any number of uses; the others, few.
    uint32_t slots[kGroupUses], starts[kGroupUses + 1] = {};
    for (int64_t i = 0, slot = 0, end = lesser(kGroupUses, group.end - group.begin); i < end; ++i) {
      slot += i > 0 && group.begin[i].row != group.begin[i - 1].row;
      slots[i] = slot;
      rows[slot] = group.begin[i].row;
      starts[slot + 1] = i + 1;
    }
    starts[group.rows] = group.end - group.begin;
    const int64_t last_start = starts[group.rows - 1];
    if (has_winners_) {
      for_strips<T, 2>(
          dim, [&](auto strip) { sum_rows<true>(group, target, slots, last_start, strip, gradients); });
    } else {
      for_strips<T, 8>(
          dim, [&](auto strip) { sum_rows<false>(group, target, slots, last_start, strip, gradients); });
    }
    for (int64_t slot = 0; upstream_.scale_by_frequency && slot < group.rows; ++slot) {
      for (int64_t i = 0; i < dim; ++i) gradients[slot * dim + i] /= starts[slot + 1] - starts[slot];
    }
  }

  template <bool kWinners, class Strip>
  void sum_rows(const RowGroup& group, const S* target, const uint32_t* slots, int64_t last_start,
                const Strip strip, T* gradients) const {
    constexpr int64_t kAhead = 24;
    const int64_t dim = table.dim, size = group.end - group.begin;
    const Use* const begin = group.begin;
    const Source* const sources = sources_.data();
    const T* const weights = upstream_.problem.weights;
    const S* const out_grad = upstream_.out_grad;
    const int32_t* const winners = upstream_.winners;
    const auto prefetch_strip = [=](const S* row) PADDLE_EXT_LAMBDA {
      prefetch_lines<Strip::kVectors * kLanes<T> * sizeof(S)>(uintptr_t(row + strip.first),
                                                              strip.width() * sizeof(S));
    };
    const auto add = [=](int64_t i, auto& sum) PADDLE_EXT_LAMBDA {
      prefetch_strip(out_grad + sources[begin[lesser(i + kAhead, size - 1)].bag].first);
      const int32_t position = begin[i].position;
      const Source source = sources[begin[i].bag];
      const Vec<T> factor = splat(weights ? weights[position] * source.factor : source.factor);
      strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
        Vec<T> grad = load(out_grad + source.first + column, n);
        if (kWinners && !source.sums) {
          const auto winner = load_pack<kLanes<T>>(winners + source.first + column, n);
          grad = __builtin_convertvector(winner, Mask<T>) == position ? grad : Vec<T>{};
        }
        sum[v] = fma(factor, grad, sum[v]);
      });
    };
    const auto save = [=](int64_t slot, const auto& sum) PADDLE_EXT_LAMBDA {
      strip.each([&](int v, int64_t column, auto n)
                     PADDLE_EXT_LAMBDA { store(gradients + slot * dim + column, sum[v], n); });
    };
    // Most rows are used once or twice. Storing after every use is cheaper than a mispredicted branch per
    // row.
    Vec<T> sum[Strip::kVectors] = {}, total[Strip::kVectors] = {};
    for (int64_t i = 0; i < last_start; ++i) {
      if (target) prefetch_strip(target + begin[i].row * dim);
      add(i, sum);
      save(slots[i], sum);
      const Mask<T> continues = Mask<T>{} - (slots[i + 1] == slots[i]);  // All ones, or zeros.
      strip.each([&](int v, int64_t, auto)
                     PADDLE_EXT_LAMBDA { sum[v] = Vec<T>(Mask<T>(sum[v]) & continues); });
    }
    sum_in_runs(last_start, size, total, add);
    save(group.rows - 1, total);
  }

  // Where a bag's gradient is, and what it is multiplied by.
  struct Source {
    int64_t first;
    T factor;
    bool sums;
  };

  const Upstream<S>& upstream_;
  const Buffer<Source> sources_;
  bool has_winners_ = false;
};

// Does all that can fail for the wanted tables, so that an update changes all of them or none.
template <class S>
class SortedTables {
 public:
  template <class Wanted>
  SortedTables(const Upstream<S>& upstream, const Wanted& is_wanted) : bags_(upstream.problem.bags) {
    check_all_ids(upstream.problem);
    readers_ = readers_by_table(upstream.problem);
    tables = std::vector<std::optional<RowGradients<S>>>(readers_.size());
    for_tables(bags_, readers_, [&](int64_t t) {
      if (is_wanted(t)) tables[t].emplace(upstream, t, readers_[t]);
    });
    int64_t largest = 0;
    for (const auto& table : tables) largest = greater(largest, table ? table->scratch_size() : 0);
    scratch_.emplace(largest);
  }

  // Calls body(t, gradients, scratch) for each wanted table.
  template <class Body>
  void each(const Body& body) {
    for_tables(bags_, readers_, [&](int64_t t) {
      if (tables[t]) body(t, *tables[t], *scratch_);
    });
  }

  std::vector<std::optional<RowGradients<S>>> tables;

 private:
  const Bags& bags_;
  std::vector<Readers> readers_;
  std::optional<ThreadScratch<Wide<S>>> scratch_;
};

constexpr int kRowsAhead = 32;

// Calls visit(i) for each of a group's rows, after prefetch_row(rows[i]) has had time to take effect.
template <class Row, class Prefetch, class Visit>
PADDLE_EXT_INLINE void for_rows(const Row* rows, int64_t count, const Prefetch& prefetch_row,
                                const Visit& visit) {
  for (int64_t i = -kRowsAhead; i < count; ++i) {
    if (i + kRowsAhead < count) prefetch_row(int64_t{rows[i + kRowsAhead]});
    if (i >= 0) visit(i);
  }
}

template <class S>
PADDLE_EXT_INLINE void narrow_into(S* to, const Wide<S>* from, int64_t size) {
  for_vectors<Wide<S>>(size,
                       [&](int64_t at, auto n) PADDLE_EXT_LAMBDA { store(to + at, load(from + at, n), n); });
}

template <class S, class T>
void regularise(const TableStep<T>& step, const S* row, int64_t dim, T* grad) {
  for_vectors<T>(dim, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
    store(grad + at, regularised<Math>(load(grad + at, n), load(row + at, n), step.l1, step.l2), n);
  });
}

// Overwrites `gradients`.
template <class Rule, class S, class T>
void update_rows(const Table<S> table, const TableStep<T> own, const Schedule<T> now, const uint32_t* rows,
                 int64_t count, T* gradients) {
  constexpr int kElementStates = Rule::kRowWise ? 0 : Rule::kStates;
  const int64_t dim = table.dim;
  for (int64_t i = 0; (own.l1 != 0 || own.l2 != 0) && i < count; ++i)
    regularise(own, table.data + rows[i] * dim, dim, gradients + i * dim);
  // A row's rate is a long chain of dependent steps. In loops of their own, many rows' chains overlap.
  T rates[Rule::kRowWise ? kGroupUses : 1];
  if constexpr (Rule::kRowWise) {
    for (int64_t i = 0; i < count; ++i) {
      prefetch_far(uintptr_t(own.states[0] + rows[i]));
      Lanes<T> squares;
      for_lanes<T>(dim, [&, grad = gradients + i * dim](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
        squares.part[part] = fma(load(grad + at, n), load(grad + at, n), squares.part[part]);
      });
      rates[i] = squares.sum();
    }
    for (int64_t i = 0; i < count; ++i)
      rates[i] = Rule::row_rate(now.rate, T(rates[i] / dim), own.states[0][rows[i]]);
  }
  const auto prefetch_states = [&](int64_t row) PADDLE_EXT_LAMBDA {
    for (int s = 0; s < kElementStates; ++s) prefetch_far(own.states[s], row * dim, dim);
  };
  for_rows(rows, count, prefetch_states, [&](int64_t i) PADDLE_EXT_LAMBDA {
    T* grad = gradients + i * dim;
    S* row = table.data + rows[i] * dim;
    const T rate = Rule::kRowWise ? rates[i] : now.rate;
    for_vectors<T>(dim, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
      Vec<T> states[kMostStates];
      for (int s = 0; s < kElementStates; ++s) states[s] = load(own.states[s] + rows[i] * dim + at, n);
      const Vec<T> direction = Rule::template direction<Math>(load(grad + at, n), states, now);
      for (int s = 0; s < kElementStates; ++s) store(own.states[s] + rows[i] * dim + at, states[s], n);
      const Vec<T> updated = fma(splat(-rate), direction, load(row + at, n) * own.kept);
      if constexpr (std::is_same_v<S, T>) {
        store(row + at, updated, n);
      } else {
        store(grad + at, updated, n);
      }
    });
    if constexpr (!std::is_same_v<S, T>) {
      const uint32_t hash = row_hash(*own.steps, own.number, rows[i]);
      for (int64_t at = 0; at < dim; ++at) row[at] = narrow_stochastically<S>(grad[at], mix(hash, at));
    }
  });
}

// Dividing by the largest magnitude first keeps the powers from overflowing.
template <class S>
double norm(const S* row, int64_t dim, Wide<S> order) {
  using T = Wide<S>;
  Lanes<T> largest, sum;
  for_lanes<T>(dim, [&](int64_t at, auto n, int part) {
    largest.part[part] = max(abs(load(row + at, n)), largest.part[part]);
  });
  const T unit = largest.largest();
  if (unit == 0 || order == kInfinity<T>) return unit;
  for_lanes<T>(dim, [&](int64_t at, auto n, int part) {
    const Vec<T> x = abs(load(row + at, n)) / unit;
    if (order == 1) {
      sum.part[part] += x;
    } else if (order == 2) {
      sum.part[part] += x * x;
    } else {
      sum.part[part] += Math::exp(Math::log(x) * order);
    }
  });
  const Vec<double> root = Math::exp(Math::log(splat<double>(sum.sum())) / double{order});
  return unit * root[0];
}

}  // namespace

template <class S>
void kernel(Target, const embedding_bag::Renorm<S>& args) {
  Problem<S> p = args.problem;
  // As in PyTorch, a padding row that appears among the ids is rescaled too.
  if (within(p.features[0].padding, p.tables[0].rows)) p.features[0].padding = kNoPadding;
  check_all_ids(p);
  const Table<S> table = p.tables[0];
  const UsesByRow uses(p.bags, readers_by_table(p)[0], table.rows);
  parallel_for(uses.groups.size(), [&](int64_t index) {
    const RowGroup& group = uses.groups[index];
    for (const Use* use = group.begin; use < group.end; ++use) {
      if (use + kRowsAhead < group.end) prefetch(table.data, use[kRowsAhead].row * table.dim, table.dim);
      if (use > group.begin && use->row == use[-1].row) continue;
      S* row = table.data + use->row * table.dim;
      const double length = norm(row, table.dim, args.norm_type);
      if (!(length > args.max_norm)) continue;
      const Wide<S> factor = args.max_norm / (length + 1e-7);
      for_vectors<Wide<S>>(table.dim,
                           [&](int64_t at, auto n) { store(row + at, load(row + at, n) * factor, n); });
    }
  });
}

template <class S>
void kernel(Target, const embedding_bag::DenseBackward<S>& args) {
  const Problem<S>& p = args.upstream.problem;
  check_all_ids(p);
  const std::vector<Readers> readers = readers_by_table(p);
  for (size_t t = 0; t < readers.size(); ++t) {
    S* const grad = args.table_grads[t];
    if (!grad) continue;
    const RowGradients<S> gradients(args.upstream, t, readers[t]);
    const int64_t dim = gradients.table.dim;
    parallel_zero(grad, gradients.table.rows * dim);
    ThreadScratch<Wide<S>> scratch(gradients.scratch_size());
    gradients.for_each_group(scratch, grad,
                             [&](const RowGroup& group, const uint32_t* rows, const Wide<S>* values) {
                               for (int64_t i = 0; i < group.rows; ++i)
                                 narrow_into(grad + rows[i] * dim, values + i * dim, dim);
                             });
  }
}

template <class S>
void kernel(Target, const embedding_bag::RowsBackward<S>& args) {
  SortedTables<S> sorted(args.upstream, [](int64_t) { return true; });
  std::vector<int64_t> counts;
  for (const auto& gradients : sorted.tables) counts.push_back(gradients->uses.touched_rows);
  std::vector<RowsOutput<S>> outputs(counts.size());
  args.reserve(args.context, counts.data(), outputs.data());
  sorted.each([&](int64_t t, const RowGradients<S>& gradients, auto& scratch) {
    const int64_t dim = gradients.table.dim;
    gradients.for_each_group(
        scratch, nullptr, [&](const RowGroup& group, const uint32_t* rows, const Wide<S>* values) {
          std::copy_n(rows, group.rows, outputs[t].rows + group.rows_before);
          narrow_into(outputs[t].values + group.rows_before * dim, values, group.rows * dim);
        });
  });
}

template <class S>
void kernel(Target, const embedding_bag::FusedUpdate<S>& args) {
  SortedTables<S> sorted(args.upstream, [&](int64_t t) { return !args.steps[t].frozen; });
  sorted.each([&](int64_t t, const RowGradients<S>& gradients, auto& scratch) {
    const TableStep<Wide<S>>& own = args.steps[t];
    gradients.for_each_group(
        scratch, gradients.table.data, [&](const RowGroup& group, const uint32_t* rows, Wide<S>* values) {
          Optimizers::with(args.optimizer, [&](auto rule) {
            const auto now = rule.schedule(own.learning_rate, args.betas, uint64_t(*own.steps) + 1);
            update_rows<decltype(rule)>(gradients.table, own, now, rows, group.rows, values);
          });
        });
    *own.steps = uint64_t(*own.steps) + (gradients.uses.touched_rows > 0);
  });
}

template <class S>
void kernel(Target, const embedding_bag::RowsUpdate<S>& args) {
  using T = Wide<S>;
  int64_t largest = 0;
  for (int64_t t = 0; t < args.count; ++t) {
    const RowGradient<S>& own = args.tables[t];
    largest = greater(largest, lesser(own.count, kGroupUses) * own.table.dim);
  }
  ThreadScratch<T> scratch(largest);
  for (int64_t t = 0; t < args.count; ++t) {
    const RowGradient<S>& own = args.tables[t];
    const TableStep<T>& step = args.steps[t];
    if (step.frozen) continue;
    parallel_blocks(own.count, kGroupUses, [&](int64_t begin, int64_t end) {
      const int64_t dim = own.table.dim;
      uint32_t rows[kGroupUses];
      std::copy(own.rows + begin, own.rows + end, rows);
      scratch.borrow([&](T* values) {
        for (int64_t i = 0; i < end - begin; ++i) {
          prefetch_far(own.table.data, rows[i] * dim, dim);
          for_vectors<T>(dim, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
            store(values + i * dim + at, load(own.gradients + (begin + i) * dim + at, n), n);
          });
        }
        Optimizers::with(args.optimizer, [&](auto rule) {
          const auto now = rule.schedule(step.learning_rate, args.betas, uint64_t(*step.steps) + 1);
          update_rows<decltype(rule)>(own.table, step, now, rows, end - begin, values);
        });
      });
    });
    *step.steps = uint64_t(*step.steps) + (own.count > 0);
  }
}

template <class T>
void kernel(Target, const embedding_bag::Descent<T>& args) {
  parallel_blocks(args.count, 2 * rows_per_task(args.table.dim), [&](int64_t begin, int64_t end) {
    const Table<T> table = args.table;
    const T rate = args.learning_rate;
    for_rows(
        args.rows + begin, end - begin,
        [&](int64_t row) PADDLE_EXT_LAMBDA { prefetch_far(table.data, row * table.dim, table.dim); },
        [&](int64_t i) PADDLE_EXT_LAMBDA {
          T* row = table.data + args.rows[begin + i] * table.dim;
          const T* grad = args.gradients + (begin + i) * table.dim;
          // No FMA, so that every instruction set rounds alike.
          for_vectors<T>(table.dim, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
            store(row + at, load(row + at, n) - rate * load(grad + at, n), n);
          });
        });
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(embedding_bag::Renorm);
PADDLE_EXT_EXPORT_ALL_FLOATS(embedding_bag::DenseBackward);
PADDLE_EXT_EXPORT_ALL_FLOATS(embedding_bag::RowsBackward);
PADDLE_EXT_EXPORT_ALL_FLOATS(embedding_bag::FusedUpdate);
PADDLE_EXT_EXPORT_ALL_FLOATS(embedding_bag::RowsUpdate);
PADDLE_EXT_EXPORT_FLOATS(embedding_bag::Descent);
