// The gradient of the per-sample weights. A team takes one use, however long its bag is.
#include "embedding_bag/cuda_uses.cuh"

namespace paddle_ext::embedding_bag {
namespace {

// dots[i] = out_grad . row(ids[i]).
template <int kCount, class S>
PADDLE_EXT_KERNEL dot_rows(View<S> view, const uint32_t* rows, const uint32_t* bags, const uint32_t* bad,
                           const Value<S>* out_grad, Wide<S>* dots) {
  const int64_t position = cuda::item() / kTeam;
  const int member = threadIdx.x % kTeam;
  Wide<S> dot = 0;
  if (position < view.bags.size) {
    const int64_t row = rows[position], bag = bags[position], index = view.feature_of(bag);
    const Feature<S> feature = view.features[index];
    const Value<S>* grad = out_grad + (bag - index * view.bags.batch) * view.width + feature.column;
    const int64_t end = row < feature.rows && !*bad ? feature.dim : 0;
    PADDLE_EXT_DEVICE_UNROLL_BY_4
    for (int64_t column = member * kCount; column < end; column += kTeam * kCount) {
      const auto values = Fetched<S, kCount>::from(feature, row, column).values(),
                 g = cuda::load<kCount>(grad + column);
      for (int c = 0; c < kCount; ++c) dot = std::fma(values.at[c], g.at[c], dot);
    }
  }
  dot = cuda::reduce_team<kTeam>(dot);
  if (position < view.bags.size && member == 0) dots[position] = dot;
}

template <class S>
PADDLE_EXT_KERNEL through_divisors(View<S> view, const uint32_t* bags, const Totals* totals, Wide<S>* dots) {
  const int64_t i = cuda::item();
  if (i >= view.bags.size) return;
  const Pooling pooling = view.features[view.feature_of(bags[i])];
  if (!pooling.divides() || pooling.pads(view.bags.ids[i])) return;
  const Totals bag = totals[bags[i]];
  const Wide<S> by = divisor_of(pooling.mode, bag.mass);
  dots[i] = weight_gradient(pooling.mode, view.weights[i], dots[i], by, bag.weighted_dots);
}

}  // namespace

template <class S>
void launch_kernels(const WeightsBackward<S>& args, const cuda::Stream& stream) {
  const Bags& bags = args.problem.bags;
  if (bags.size == 0 || bags.count() == 0)
    return cuda::fill(args.weights_grad, 0, bags.size * sizeof(Wide<S>), stream);
  const Prepared<S> prepared(args.problem, stream);
  const View<S>& view = prepared.view;
  const Uses uses(args.problem, view, /*lists_positions=*/false, stream);
  const auto body = [&](auto n) {
    cuda::launch_items(dot_rows<decltype(n)::value, S>, bags.size * kTeam, stream, view, uses.rows.data,
                       uses.bags.data, uses.bad(), args.out_grad, args.weights_grad);
  };
  prepared.with_packets(body, args.out_grad);
  if (!args.problem.any(&Pooling::divides)) return;
  const cuda::Array<Totals> totals(bags.count(), stream);
  total_all_bags<S>(view, args.weights_grad, totals.data, 1, nullptr, stream);
  cuda::launch_items(through_divisors<S>, bags.size, stream, view, uses.bags.data, totals.data,
                     args.weights_grad);
}

}  // namespace paddle_ext::embedding_bag

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(embedding_bag::WeightsBackward);
PADDLE_EXT_EXPORT_CUDA(embedding_bag::WeightsBackward<paddle_ext::embedding_bag::Codes<8>>);
PADDLE_EXT_EXPORT_CUDA(embedding_bag::WeightsBackward<paddle_ext::embedding_bag::Codes<4>>);
