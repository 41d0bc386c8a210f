// The kernels that write to a table: the fused optimizers and max_norm.
#include "embedding_bag/cuda_by_row.cuh"
#include "embedding_bag/optimizers.h"
#include "embedding_bag/update.h"

namespace paddle_ext::embedding_bag {
namespace {

template <class S>
struct Target : Table<S>, TableStep<Wide<S>> {};

// Moves kCount columns of a row by -rate * direction, after its decay.
template <int kCount, class S, class T>
__device__ void descend(const Target<S>& target, int64_t row, int64_t column, T rate,
                        const Packet<T, kCount>& direction) {
  S* const at = target.data + row * target.dim + column;
  const auto old = cuda::load<kCount>(at);
  Packet<S, kCount> updated;
  PADDLE_EXT_DEVICE_UNROLL
  for (int c = 0; c < kCount; ++c) {
    const T value = std::fma(-rate, direction.at[c], old.at[c] * target.kept);
    if constexpr (std::is_same_v<S, T>) {
      updated.at[c] = value;
    } else {
      updated.at[c] =
          narrow_stochastically<S>(value, mix(row_hash(*target.steps, target.number, row), column + c));
    }
  }
  *reinterpret_cast<Packet<S, kCount>*>(at) = updated;
}

// Turns a gradient into the rule's direction, and advances the states from the element `at` on.
template <class Rule, int kCount, class T>
__device__ void direct(const TableStep<T>& step, const Schedule<T>& now, int64_t at,
                       Packet<T, kCount>& grad) {
  constexpr int kStates = Rule::kRowWise ? 0 : Rule::kStates;
  Packet<T, kCount> packets[kMostStates] = {};
  if constexpr (kStates > 0) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int s = 0; s < kStates; ++s) packets[s] = cuda::load<kCount>(step.states[s] + at);
  }
  PADDLE_EXT_DEVICE_UNROLL
  for (int c = 0; c < kCount; ++c) {
    T states[kMostStates];
    for (int s = 0; s < kMostStates; ++s) states[s] = packets[s].at[c];
    grad.at[c] = Rule::template direction<cuda::Math>(grad.at[c], states, now);
    for (int s = 0; s < kMostStates; ++s) packets[s].at[c] = states[s];
  }
  if constexpr (kStates > 0) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int s = 0; s < kStates; ++s) cuda::store(step.states[s] + at, packets[s]);
  }
}

// A row-wise rule needs a whole row's gradient, so that is only stored here, at its head.
template <class S>
struct Update {
  using T = Wide<S>;

  template <int kCount>
  __device__ void operator()(const Owner& owner, int64_t column, Packet<T, kCount> grad) const {
    const Target<S>& target = targets[owner.table];
    if (target.frozen || column >= target.dim) return;
    const int64_t at = owner.row * target.dim + column;
    if (column == 0 && !touched[owner.table]) touched[owner.table] = 1;
    if (target.l1 != 0 || target.l2 != 0) {
      const auto weight = cuda::load<kCount>(target.data + at);
      for (int c = 0; c < kCount; ++c)
        grad.at[c] = regularised<cuda::Math>(grad.at[c], weight.at[c], target.l1, target.l2);
    }
    if (stored) return cuda::store(stored + owner.head * widest + column, grad);
    const Schedule<T> now = schedules[owner.table];
    Optimizers::with(optimizer, [&](auto rule) { direct<decltype(rule)>(target, now, at, grad); });
    descend(target, owner.row, column, now.rate, grad);
  }

  int optimizer;
  const Target<S>* targets;
  Schedule<T>* schedules;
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
  const Target<S>& target = update.targets[owner.table];
  const int64_t dim = leads && !target.frozen ? target.dim : 0;
  T state = dim ? target.states[0][owner.row] : 0;
  T squares = 0;
  for (int64_t column = member * kCount; column < dim; column += kTeam * kCount) {
    for (T value : cuda::load<kCount>(update.stored + i * update.widest + column).at)
      squares = std::fma(value, value, squares);
  }
  squares = cuda::reduce_team<kTeam>(squares);
  if (dim == 0) return;
  T rate = update.schedules[owner.table].rate;
  Optimizers::with(update.optimizer, [&](auto rule) { rate = rule.row_rate(rate, T(squares / dim), state); });
  if (member == 0) target.states[0][owner.row] = state;
  for (int64_t column = member * kCount; column < dim; column += kTeam * kCount)
    descend(target, owner.row, column, rate, cuda::load<kCount>(update.stored + i * update.widest + column));
}

template <class S>
PADDLE_EXT_KERNEL schedule_steps(Update<S> update, int64_t tables, Betas betas) {
  const int64_t t = cuda::item();
  if (t >= tables) return;
  const Target<S>& target = update.targets[t];
  Optimizers::with(update.optimizer, [&](auto rule) {
    update.schedules[t] = rule.schedule(target.learning_rate, betas, uint64_t(*target.steps) + 1);
  });
}

template <class S>
PADDLE_EXT_KERNEL count_steps(Update<S> update, int64_t tables) {
  const int64_t t = cuda::item();
  if (t < tables) *update.targets[t].steps = uint64_t(*update.targets[t].steps) + update.touched[t];
}

// Dividing by the largest magnitude first keeps the powers from overflowing.
template <class S>
PADDLE_EXT_KERNEL rescale_rows(Sorted<S> sorted, double max_norm, Wide<S> order) {
  using T = Wide<S>;
  const int64_t i = cuda::item() / kTeam;
  const int member = threadIdx.x % kTeam;
  const Table<S> table = sorted.view.features[0];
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
  const int64_t tables = upstream.problem.tables.size();
  std::vector<Target<S>> listed;
  uintptr_t states = 0;
  for (int64_t t = 0; t < tables; ++t) {
    listed.push_back({upstream.problem.tables[t], args.steps[t]});
    for (const T* state : args.steps[t].states) states |= uintptr_t(state);
  }
  const bool row_wise = Optimizers::kRowWise[args.optimizer];
  const cuda::Array<Target<S>> targets(listed, stream);
  const cuda::Array<Schedule<T>> schedules(tables, stream);
  const cuda::Array<T> stored(row_wise ? bags.size * view.widest : 0, stream);
  const Update<S> update{args.optimizer,      targets.data, schedules.data,
                         uses.uses.touched(), stored.data,  view.widest};
  cuda::launch_items(schedule_steps<S>, tables, stream, update, tables, args.betas);
  const auto body = [&](auto n) {
    constexpr int kCount = decltype(n)::value;
    sum_by_row<kCount>(upstream, uses.sorted, update, stream);
    if (row_wise)
      cuda::launch_items(update_row_wise<kCount, S>, bags.size * kTeam, stream, uses.sorted, update);
  };
  uses.prepared.with_packets(body, upstream.out_grad, upstream.winners, reinterpret_cast<const T*>(states));
  cuda::launch_items(count_steps<S>, tables, stream, update, tables);
}

// The lookup that follows reports a bad id.
template <class S>
void launch_kernels(const Renorm<S>& args, const cuda::Stream& stream) {
  Problem<S> p = args.problem;
  if (p.bags.size == 0 || p.bags.count() == 0) return;
  cuda::raise_deferred(stream);
  // As in PyTorch, a padding row that appears among the ids is rescaled too.
  if (within(p.features[0].padding, p.tables[0].rows)) p.features[0].padding = kNoPadding;
  const SortedUses<S> uses(p, /*by_position=*/false, stream);
  cuda::launch_items(rescale_rows<S>, p.bags.size * kTeam, stream, uses.sorted, args.max_norm,
                     args.norm_type);
}

}  // namespace paddle_ext::embedding_bag

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(embedding_bag::FusedUpdate);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(embedding_bag::Renorm);
