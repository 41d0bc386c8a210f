// A table's gradient, dense or row-sparse.
#include "embedding_bag/cuda_by_row.cuh"

namespace paddle_ext::embedding_bag {
namespace {

// Stores a row's gradient: at the row's own place, or at slots[head].
template <class S>
struct Store {
  template <int kCount>
  __device__ void operator()(const Owner& owner, int64_t column, const Packet<Wide<S>, kCount>& sum) const {
    const Table<S> to = gradients[owner.table];
    if (!to.data || column >= to.dim) return;
    cuda::store(to.data + int64_t{slots ? slots[owner.head] : owner.row} * to.dim + column, sum);
  }

  List<Table<S>> gradients;
  const uint32_t* slots;
};

// Each sorted use's table, or -1 if it is not the first of a row.
template <class S>
PADDLE_EXT_KERNEL mark_heads(Sorted<S> sorted, int32_t* tables) {
  const int64_t i = cuda::item();
  if (i < sorted.view.bags.size) tables[i] = sorted.leads(i) ? int32_t(sorted.owner(i).table) : -1;
}

template <class S>
void store_gradients(const Upstream<S>& upstream, const SortedUses<S>& uses,
                     const std::vector<Table<S>>& gradients, const uint32_t* slots,
                     const cuda::Stream& stream) {
  const Uploaded<Table<S>> uploaded(gradients, stream);
  const auto body = [&](auto n) {
    sum_by_row<decltype(n)::value>(upstream, uses.sorted, Store<S>{uploaded.view, slots}, stream);
  };
  uintptr_t addresses = 0;
  for (const Table<S>& gradient : gradients) addresses |= uintptr_t(gradient.data);
  uses.prepared.with_packets(body, upstream.out_grad, upstream.winners,
                             reinterpret_cast<const S*>(addresses));
}

}  // namespace

template <class S>
void launch_kernels(const DenseBackward<S>& args, const cuda::Stream& stream) {
  const Problem<S>& p = args.upstream.problem;
  std::vector<Table<S>> gradients = p.tables;
  for (size_t t = 0; t < gradients.size(); ++t) {
    gradients[t].data = args.table_grads[t];
    if (gradients[t].data)
      cuda::fill(gradients[t].data, 0, gradients[t].rows * gradients[t].dim * sizeof(S), stream);
  }
  if (p.bags.size == 0 || p.bags.count() == 0) return;
  const SortedUses<S> uses(p, needs_positions(args.upstream), stream);
  store_gradients<S>(args.upstream, uses, gradients, nullptr, stream);
}

// It waits once, since Paddle keeps a gradient's rows on the host.
template <class S>
void launch_kernels(const RowsBackward<S>& args, const cuda::Stream& stream) {
  const Problem<S>& p = args.upstream.problem;
  const int64_t size = p.bags.size;
  std::vector<int64_t> counts(p.tables.size());
  std::vector<RowsOutput<S>> outputs(p.tables.size());
  if (size == 0 || p.bags.count() == 0) return args.reserve(args.context, counts.data(), outputs.data());

  const SortedUses<S> uses(p, needs_positions(args.upstream), stream);
  const cuda::Array<int32_t> heads(2 * size, stream);
  cuda::launch_items(mark_heads<S>, size, stream, uses.sorted, heads.data);
  cuda::copy(heads.data + size, uses.sorted.rows, size * sizeof(uint32_t), stream);
  const std::vector<int32_t> found = cuda::download(heads.data, 2 * size, stream);
  std::vector<uint32_t> slots(size);
  for (int64_t i = 0; i < size; ++i) {
    if (found[i] >= 0) slots[i] = counts[found[i]]++;
  }
  args.reserve(args.context, counts.data(), outputs.data());
  for (int64_t i = 0; i < size; ++i) {
    if (found[i] >= 0) outputs[found[i]].rows[slots[i]] = uint32_t(found[size + i]);
  }
  std::vector<Table<S>> gradients;
  for (size_t t = 0; t < p.tables.size(); ++t)
    gradients.push_back({outputs[t].values, counts[t], p.tables[t].dim});
  store_gradients(args.upstream, uses, gradients, cuda::Array<uint32_t>(slots, stream).data, stream);
}

}  // namespace paddle_ext::embedding_bag

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(embedding_bag::DenseBackward);
PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(embedding_bag::RowsBackward);
