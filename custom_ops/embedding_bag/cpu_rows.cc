// The CPU kernels that walk the touched rows: gradients, fused updates and max_norm.
#include <cmath>

#include "core/math.h"
#include "embedding_bag/by_row.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace embedding_bag;

template <class S>
UsesByRow sort_uses(const Problem<S>& p) {
  std::vector<int64_t> rows;
  for (int64_t t = 0; t < p.bags.tables; ++t) rows.push_back(p.tables[t].rows);
  return UsesByRow(p.bags, rows);
}

// The gradients of the touched rows, a group at a time.
template <class S>
class RowGradients {
  using T = Wide<S>;

 public:
  explicit RowGradients(const Upstream<S>& upstream)
      : uses(sort_uses(upstream.problem)), upstream_(upstream), sources_(upstream.problem.bags.size) {
    const Problem<S>& p = upstream.problem;
    parallel_blocks(p.bags.tables * p.bags.batch, 1024, [&](int64_t begin, int64_t end) {
      for (int64_t bag = begin, sample = begin % p.bags.batch; bag < end; ++bag) {
        const T by = divisor(p.bags, p.weights, bag), factor = by == 0 ? 0 : upstream.scale / by;
        for (int64_t i = p.bags.offsets[bag], stop = p.bags.offsets[bag + 1]; i < stop; ++i) {
          sources_[i] = {uint32_t(sample), p.weights ? p.weights[i] * factor : factor};
        }
        if (++sample == p.bags.batch) sample = 0;
      }
    });
  }

  // Calls visit(group, rows, gradients), where `gradients` is [group.rows, dim].
  template <class Visit>
  void for_each_group(const Visit& visit) const {
    parallel_for(uses.groups.size(), [&](int64_t index) {
      const RowGroup& group = uses.groups[index];
      const Buffer<uint32_t> rows(group.rows + 1), starts(group.rows + 1);
      const Buffer<T> gradients(group.rows * upstream_.problem.tables[group.table].dim);
      compute(group, rows.data(), starts.data(), gradients.data());
      visit(group, rows.data(), gradients.data());
    });
  }

  const UsesByRow uses;

 private:
  struct Source {
    uint32_t sample;
    T factor;
  };

  void compute(const RowGroup& group, uint32_t* rows, uint32_t* starts, T* gradients) const {
    const int64_t size = group.end - group.begin, dim = upstream_.problem.tables[group.table].dim;
    starts[0] = 0;
    for (int64_t i = 0, row = 0; i < size; ++i) {
      row += i > 0 && group.begin[i].row != group.begin[i - 1].row;
      rows[row] = group.begin[i].row, starts[row + 1] = i + 1;
    }
    if (upstream_.problem.bags.picks_winners()) {
      for_strips<T, 2>(dim, [&](auto strip) { sum_rows<true>(group, starts, strip, gradients); });
    } else {
      for_strips<T, 8>(dim, [&](auto strip) { sum_rows<false>(group, starts, strip, gradients); });
    }
  }

  template <bool kWinners, class Strip>
  void sum_rows(const RowGroup& group, const uint32_t* starts, const Strip strip, T* gradients) const {
    const Table<S> table = upstream_.problem.tables[group.table];
    const int64_t width = upstream_.problem.width;
    const Source* sources = sources_.data();
    for (int64_t row = 0; row < group.rows; ++row) {
      Vec<T> total[Strip::kVectors] = {};
      sum_in_runs(starts[row], starts[row + 1], total, [&](int64_t i, auto& sum) PADDLE_EXT_LAMBDA {
        const int32_t position = group.begin[i].position;
        const Source source = sources[position];
        const int64_t first = source.sample * width + table.column;
        strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
          Vec<T> grad = load(upstream_.out_grad + first + column, n);
          if constexpr (kWinners) {
            const auto winners = load_pack<kLanes<T>>(upstream_.winners + first + column, n);
            grad = __builtin_convertvector(winners, Mask<T>) == position ? grad : Vec<T>{};
          }
          sum[v] = fma(splat(source.factor), grad, sum[v]);
        });
      });
      const T repeats = upstream_.scale_by_frequency ? starts[row + 1] - starts[row] : 1;
      strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
        store(gradients + row * table.dim + column, repeats == 1 ? total[v] : total[v] / repeats, n);
      });
    }
  }

  const Upstream<S> upstream_;
  const Buffer<Source> sources_;  // By position: whose gradient the id receives, and times what.
};

constexpr int kRowsAhead = 12;

// Calls visit(i) for each of a group's rows, after prefetch_row(rows[i]) has had time to take effect.
template <class Prefetch, class Visit>
PADDLE_EXT_INLINE void for_rows(const uint32_t* rows, int64_t count, const Prefetch& prefetch_row, const Visit& visit) {
  for (int64_t i = -kRowsAhead; i < count; ++i) {
    if (i + kRowsAhead < count) prefetch_row(int64_t{rows[i + kRowsAhead]});
    if (i >= 0) visit(i);
  }
}

template <class S>
PADDLE_EXT_INLINE void narrow_into(S* to, const Wide<S>* from, int64_t size) {
  for_vectors<Wide<S>>(size, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA { store(to + at, load(from + at, n), n); });
}

// Dividing by the largest magnitude first keeps the powers from overflowing.
template <class S>
double norm(const S* row, int64_t dim, Wide<S> order) {
  using T = Wide<S>;
  Lanes<T> largest, sum;
  for_lanes<T>(dim, [&](int64_t at, auto n, int part) { largest.part[part] = max(abs(load(row + at, n)), largest.part[part]); });
  const T unit = largest.largest();
  if (unit == 0 || order == kInfinity<T>) return unit;
  for_lanes<T>(dim, [&](int64_t at, auto n, int part) {
    const Vec<T> x = abs(load(row + at, n)) / unit;
    sum.part[part] += order == 2 ? x * x : order == 1 ? x : exp(log(x) * order);
  });
  return unit * scalar_exp(scalar_log(sum.sum()) / order);
}

}  // namespace

template <class S>
void kernel(Target, const embedding_bag::Renorm<S>& args) {
  Problem<S> p = args.problem;
  // As in PyTorch, a padding row that appears among the ids is rescaled too.
  if (within(p.bags.padding, p.tables[0].rows)) p.bags.padding = kNoPadding;
  const UsesByRow uses = sort_uses(p);
  parallel_for(uses.groups.size(), [&](int64_t index) {
    const RowGroup& group = uses.groups[index];
    const Table<S>& table = p.tables[group.table];
    for (const Use* use = group.begin; use < group.end; ++use) {
      if (use + kRowsAhead < group.end) prefetch(table.data, use[kRowsAhead].row * table.dim, table.dim);
      if (use > group.begin && use->row == use[-1].row) continue;
      S* row = table.data + use->row * table.dim;
      const double length = norm(row, table.dim, args.norm_type);
      if (!(length > args.max_norm)) continue;
      const Wide<S> factor = args.max_norm / (length + 1e-7);
      for_vectors<Wide<S>>(table.dim, [&](int64_t at, auto n) { store(row + at, load(row + at, n) * factor, n); });
    }
  });
}

template <class S>
void kernel(Target, const embedding_bag::DenseBackward<S>& args) {
  const RowGradients<S> gradients(args.upstream);
  const int64_t dim = args.upstream.problem.tables[0].dim;
  parallel_zero(args.table_grad, args.upstream.problem.tables[0].rows * dim);
  gradients.for_each_group([&](const RowGroup& group, const uint32_t* rows, const Wide<S>* values) {
    for_rows(rows, group.rows, [&](int64_t row) { prefetch(args.table_grad, row * dim, dim); },
             [&](int64_t i) { narrow_into(args.table_grad + rows[i] * dim, values + i * dim, dim); });
  });
}

template <class S>
void kernel(Target, const embedding_bag::RowsBackward<S>& args) {
  const RowGradients<S> gradients(args.upstream);
  std::vector<RowsOutput<S>> outputs(args.upstream.problem.bags.tables);
  args.reserve(args.context, gradients.uses.touched_rows.data(), outputs.data());
  gradients.for_each_group([&](const RowGroup& group, const uint32_t* rows, const Wide<S>* values) {
    const int64_t dim = args.upstream.problem.tables[group.table].dim;
    const RowsOutput<S> output = outputs[group.table];
    for (int64_t i = 0; i < group.rows; ++i) output.rows[group.rows_before + i] = rows[i];
    narrow_into(output.values + group.rows_before * dim, values, group.rows * dim);
  });
}

template <class S>
void kernel(Target, const embedding_bag::FusedUpdate<S>& args) {
  using T = Wide<S>;
  const Optimizer optimizer = args.optimizer;
  const T rate = args.learning_rate, epsilon = kAdagradEpsilon;
  RowGradients<S>(args.upstream).for_each_group([&](const RowGroup& group, const uint32_t* rows, const T* values) {
    const Table<S> table = args.upstream.problem.tables[group.table];
    if (!table.data) return;
    const int64_t dim = table.dim, state_size = optimizer == Optimizer::kAdagrad ? dim : 1;
    T* const states = optimizer == Optimizer::kSgd ? nullptr : args.accumulators[group.table];
    const auto prefetch_row = [&](int64_t row) {
      prefetch(table.data, row * dim, dim);
      if (states) prefetch(states, row * state_size, state_size);
    };
    for_rows(rows, group.rows, prefetch_row, [&](int64_t i) {
      const T* grad = values + i * dim;
      S* row = table.data + rows[i] * dim;
      T step = rate;
      if (optimizer == Optimizer::kRowwiseAdagrad) {
        Lanes<T> squares;
        for_lanes<T>(dim, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
          squares.part[part] = fma(load(grad + at, n), load(grad + at, n), squares.part[part]);
        });
        step /= std::sqrt(states[rows[i]] += squares.sum() / dim) + epsilon;
      }
      for_vectors<T>(dim, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
        Vec<T> direction = load(grad + at, n);
        if (optimizer == Optimizer::kAdagrad) {
          T* state = states + rows[i] * dim + at;
          const Vec<T> squares = fma(direction, direction, load(state, n));
          store(state, squares, n);
          direction /= sqrt(squares) + epsilon;
        }
        store(row + at, fma(splat(-step), direction, load(row + at, n)), n);
      });
    });
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(embedding_bag::Renorm);
PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(embedding_bag::DenseBackward);
PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(embedding_bag::RowsBackward);
PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(embedding_bag::FusedUpdate);
