// The kernels that write to a table: the fused optimizers and max_norm.
#include "embedding_bag/cuda_by_row.cuh"
#include "embedding_bag/update.h"

namespace paddle_ext::embedding_bag {
namespace {

// Moves kCount columns of a row by -rate * direction.
template <int kCount, class S, class T>
__device__ void descend(const Table<S>& table, const TableStep<T>& step, int64_t row, int64_t column, T rate,
                        const Packet<T, kCount>& direction) {
  S* const at = table.data + row * table.dim + column;
  const auto old = cuda::load<kCount>(at);
  Packet<S, kCount> updated;
  PADDLE_EXT_DEVICE_UNROLL
  for (int c = 0; c < kCount; ++c) {
    const T value = std::fma(-rate, direction.at[c], old.at[c]);
    if constexpr (std::is_same_v<S, T>) {
      updated.at[c] = value;
    } else {
      updated.at[c] =
          narrow_stochastically<S>(value, mix(row_hash(*step.steps, step.number, row), column + c));
    }
  }
  *reinterpret_cast<Packet<S, kCount>*>(at) = updated;
}

// Row-wise Adagrad needs a whole row's gradient, so that is only stored here, at its head.
template <class S>
struct Update {
  using T = Wide<S>;

  template <int kCount>
  __device__ void operator()(const Owner& owner, int64_t column, Packet<T, kCount> grad) const {
    const Table<S> table = tables[owner.table];
    const TableStep<T> step = steps[owner.table];
    if (!table.data) return;
    const int64_t at = owner.row * table.dim + column;
    if (column == 0 && !touched[owner.table]) touched[owner.table] = 1;
    if (step.l1 != 0 || step.l2 != 0) {
      const auto weight = cuda::load<kCount>(table.data + at);
      for (int c = 0; c < kCount; ++c)
        grad.at[c] = regularised<cuda::Math>(grad.at[c], weight.at[c], step.l1, step.l2);
    }
    if (optimizer == Optimizer::kRowwiseAdagrad)
      return cuda::store(stored + owner.head * widest + column, grad);
    if (optimizer == Optimizer::kAdagrad) {
      auto squares = cuda::load<kCount>(step.accumulator + at);
      for (int c = 0; c < kCount; ++c) {
        squares.at[c] = std::fma(grad.at[c], grad.at[c], squares.at[c]);
        grad.at[c] /= std::sqrt(squares.at[c]) + T(kAdagradEpsilon);
      }
      cuda::store(step.accumulator + at, squares);
    }
    descend(table, step, owner.row, column, step.learning_rate, grad);
  }

  Optimizer optimizer;
  ByTable<Table<S>> tables;
  ByTable<TableStep<T>> steps;
  uint32_t* touched;
  T* stored;
  int64_t widest;
};

template <int kCount, class S>
PADDLE_EXT_KERNEL update_row_wise(Sorted<S> sorted, Update<S> update) {
  using T = Wide<S>;
  const int64_t i = cuda::item() / kTeam;
  const int member = threadIdx.x % kTeam;
  const bool leads = sorted.leads(i);
  const Owner owner = leads ? sorted.owner(i) : Owner{};
  const Table<S> table = update.tables[owner.table];
  const TableStep<T> step = update.steps[owner.table];
  const int64_t dim = leads && table.data ? table.dim : 0;
  const T before = dim ? step.accumulator[owner.row] : 0;
  T squares = 0;
  for (int64_t column = member * kCount; column < dim; column += kTeam * kCount) {
    for (T value : cuda::load<kCount>(update.stored + i * update.widest + column).at)
      squares = std::fma(value, value, squares);
  }
  squares = cuda::reduce_team<kTeam>(squares);
  if (dim == 0) return;
  const T total = before + squares / dim, rate = step.learning_rate / (std::sqrt(total) + T(kAdagradEpsilon));
  if (member == 0) step.accumulator[owner.row] = total;
  for (int64_t column = member * kCount; column < dim; column += kTeam * kCount)
    descend(table, step, owner.row, column, rate,
            cuda::load<kCount>(update.stored + i * update.widest + column));
}

template <class T>
PADDLE_EXT_KERNEL count_steps(ByTable<TableStep<T>> steps, const uint32_t* touched, int64_t tables) {
  if (cuda::item() < tables) *steps[cuda::item()].steps += touched[cuda::item()];
}

// Dividing by the largest magnitude first keeps the powers from overflowing.
template <class S>
PADDLE_EXT_KERNEL rescale_rows(Sorted<S> sorted, double max_norm, Wide<S> order) {
  using T = Wide<S>;
  const int64_t i = cuda::item() / kTeam;
  const int member = threadIdx.x % kTeam;
  const Table<S> table = sorted.view.tables[0];
  const int64_t dim = sorted.leads(i) ? table.dim : 0;
  S* const row = table.data + (dim ? sorted.rows[i] * dim : 0);
  const auto larger = [](T a, T b) { return std::fmax(a, b); };
  T unit = 0, sum = 0;
  for (int64_t column = member; column < dim; column += kTeam)
    unit = larger(unit, std::fabs(widen(row[column])));
  unit = cuda::reduce_team<kTeam>(unit, larger);
  const bool sums = unit != 0 && order != kInfinity<T>;
  for (int64_t column = member; sums && column < dim; column += kTeam) {
    const T x = std::fabs(widen(row[column])) / unit;
    sum += order == 1 ? x : order == 2 ? x * x : std::pow(x, order);
  }
  sum = cuda::reduce_team<kTeam>(sum);
  const double length = sums ? unit * std::pow(double{sum}, 1 / double{order}) : unit;
  if (!(length > max_norm)) return;
  const T factor = max_norm / (length + 1e-7);
  for (int64_t column = member; column < dim; column += kTeam)
    row[column] = narrow<S>(widen(row[column]) * factor);
}

}  // namespace

template <class S>
void launch_kernels(const FusedUpdate<S>& args, const cuda::Stream& stream) {
  using T = Wide<S>;
  const Upstream<S>& upstream = args.upstream;
  const Bags& bags = upstream.problem.bags;
  if (bags.size == 0 || bags.count() == 0) return;
  const SortedUses<S> uses(upstream.problem, needs_positions(upstream), stream);
  const View<S>& view = uses.sorted.view;
  const Uploaded<TableStep<T>> steps(args.steps, bags.tables, stream);
  const bool row_wise = args.optimizer == Optimizer::kRowwiseAdagrad;
  const cuda::Array<T> stored(row_wise ? bags.size * view.widest : 0, stream);
  const Update<S> update{args.optimizer,      view.tables, steps.view,
                         uses.uses.touched(), stored.data, view.widest};
  uintptr_t accumulators = 0;
  for (int64_t t = 0; t < bags.tables; ++t) accumulators |= uintptr_t(args.steps[t].accumulator);
  const auto body = [&](auto n) {
    constexpr int kCount = decltype(n)::value;
    sum_by_row<kCount>(upstream, uses.sorted, update, stream);
    if (row_wise)
      cuda::launch_items(update_row_wise<kCount, S>, bags.size * kTeam, stream, uses.sorted, update);
  };
  uses.prepared.with_packets(body, upstream.out_grad, upstream.winners,
                             reinterpret_cast<const T*>(accumulators));
  cuda::launch_items(count_steps<T>, bags.tables, stream, steps.view, update.touched, bags.tables);
}

// The lookup that follows reports a bad id.
template <class S>
void launch_kernels(const Renorm<S>& args, const cuda::Stream& stream) {
  Problem<S> p = args.problem;
  if (p.bags.size == 0 || p.bags.count() == 0) return;
  cuda::raise_deferred(stream);
  // As in PyTorch, a padding row that appears among the ids is rescaled too.
  if (within(p.bags.padding, p.tables[0].rows)) p.bags.padding = kNoPadding;
  const SortedUses<S> uses(p, /*by_position=*/false, stream);
  cuda::launch_items(rescale_rows<S>, p.bags.size * kTeam, stream, uses.sorted, args.max_norm,
                     args.norm_type);
}

}  // namespace paddle_ext::embedding_bag

PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(embedding_bag::FusedUpdate);
PADDLE_EXT_EXPORT_CUDA_FLOATS_AND_HALVES(embedding_bag::Renorm);
