// What every binding of embedding_bag starts with: one call's tensors, checked, as the kernels' arguments.
#pragma once

#include <algorithm>

#include "bridge/op.h"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {

inline constexpr char kName[] = "embedding_bag";

enum Input { kTable, kSampleWeights, kIds, kOffsets };

// The ops share these, and add their own after them.
struct BagAttributes {
  std::string mode;
  int64_t padding_idx;
  bool include_last_offset, scale_grad_by_freq;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("mode", mode);
    visit("padding_idx", padding_idx);
    visit("include_last_offset", include_last_offset);
    visit("scale_grad_by_freq", scale_grad_by_freq);
    visit("needs_grad", needs_grad);
  }
};

// One call's ids and offsets, as int64. Offsets are checked here if they are on the host, and else by a
// kernel.
class Batch {
 public:
  Batch(const Device& on, const BagAttributes& attributes, int64_t tables, const MaybeTensor& weights,
        const Tensor& x, const MaybeTensor& offsets)
      : device(on), attributes_(attributes), ids_(on.indices(x, "x")), weights_(weights) {
    const int64_t size = ids_.numel();
    require(size <= kMaxItems, "x may hold at most ", kMaxItems, " ids, got ", size);
    // Paddle hands over an empty optional input as an absent one.
    const bool flat = offsets || ids_.shape().size() == 1;
    const int64_t count =
        flat ? take_offsets(offsets ? *offsets : kCpu.empty({0}, DType::INT64)) : take_regular_bags();
    require(tables > 0 && count % tables == 0, "offsets must have ", tables, " * batch + 1 entries, got ",
            count + 1);
    if (flat || tables > 1) bag_shape_ = {count / tables};
    bags = {device.data<int64_t>(ids_, "x"),
            offsets_.defined() ? device.data<int64_t>(offsets_, "offsets") : nullptr,
            tables,
            count / tables,
            size,
            attributes.padding_idx,
            choose<Mode>("mode", attributes.mode, {"sum", "mean", "sqrtn", "max", "min"}),
            !offsets_.defined() || offsets_.numel() > count};
    require_if_given(attributes.needs_grad[kSampleWeights], weights, "per_sample_weights", ids_.shape());
    require(!present(weights) || !bags.picks_winners(), "per_sample_weights cannot be used with mode '",
            attributes.mode, "'");
  }

  template <class S>
  Problem<S> problem(const std::vector<Table<S>>& tables) const {
    return {bags, tables.data(), device.data<Wide<S>>(weights_, "per_sample_weights", ids_.shape()),
            tables.back().column + tables.back().dim};
  }

  Shape out_shape(int64_t width) const {
    Shape shape = bag_shape_;
    shape.push_back(width);
    return shape;
  }

  // Appends the output and the winners.
  template <class S>
  void look_up(const Problem<S>& p, Tensors& outputs, bool trusted = false) const {
    const bool keep_winners = attributes_.needs_grad[kTable] && bags.picks_winners();
    const Shape shape = out_shape(p.width);
    run(device, Forward<S>{p, device.output<Value<S>>(outputs, shape),
                           device.output<int32_t>(outputs, shape, keep_winners), trusted});
  }

  template <class S>
  void append_weights_grad(const Problem<S>& p, const Tensor& out_grad, Tensors& grads) const {
    const WeightsBackward<S> args{
        p, device.data<Value<S>>(out_grad, "the output's gradient", out_shape(p.width)),
        device.output<Wide<S>>(grads, ids_.shape(), attributes_.needs_grad[kSampleWeights])};
    if (!args.weights_grad) return;
    run(device, args);
  }

  template <class S>
  Upstream<S> upstream(const Problem<S>& p, const Tensor& out_grad, const Tensor& winners,
                       double scale) const {
    const Shape shape = out_shape(p.width);
    return {p, device.data<S>(out_grad, "the output's gradient", shape),
            bags.picks_winners() ? device.data<int32_t>(winners, "winners", shape) : nullptr,
            attributes_.scale_grad_by_freq, scale};
  }

  const Device device;
  Bags bags;

 private:
  static int64_t checked_count(int64_t count) {
    require(count <= kMaxItems, "there may be at most ", kMaxItems, " bags, got ", count);
    return count;
  }

  // Each returns the number of bags.
  int64_t take_regular_bags() {
    bag_shape_ = ids_.shape();
    require(bag_shape_.size() > 1, "x must have shape [..., bag] when there are no offsets, got ",
            bag_shape_);
    const int64_t length = bag_shape_.back();
    bag_shape_.pop_back();
    int64_t count = 1;
    for (int64_t size : bag_shape_) count = checked_product(count, size);
    checked_count(count);
    if (!device.is_cpu()) return count;
    offsets_ = kCpu.empty({count + 1}, DType::INT64);
    int64_t* offsets = kCpu.data<int64_t>(offsets_, "offsets");
    for (int64_t bag = 0; bag <= count; ++bag) offsets[bag] = bag * length;
    return count;
  }

  int64_t take_offsets(const Tensor& tensor) {
    const bool include_last = attributes_.include_last_offset;
    const int64_t size = shape_like(ids_, "x", {kAny})[0], given = shape_like(tensor, "offsets", {kAny})[0];
    require(given > 0 || (size == 0 && !include_last), "offsets is empty, with ", size, " ids",
            include_last ? " and include_last_offset" : "");
    const int64_t count = checked_count(include_last ? given - 1 : given);
    if (!device.is_cpu() && !tensor.is_cpu() && given > 0) {
      offsets_ = device.indices(tensor, "offsets");
      return count;
    }
    const Tensor complete = kCpu.empty({count + 1}, DType::INT64);
    int64_t* offsets = kCpu.data<int64_t>(complete, "offsets");
    offsets[count] = size;
    std::copy_n(kCpu.data<int64_t>(kCpu.indices(tensor, "offsets"), "offsets"), given, offsets);
    if (offsets[0] != 0) fail_at(kFirstOffset, 0, offsets[0], size);
    if (const int64_t i = std::is_sorted_until(offsets, offsets + given) - offsets; i < given)
      fail_at(kDecreasingOffset, i, offsets[i], offsets[i - 1]);
    if (const int64_t i = std::upper_bound(offsets, offsets + given, size) - offsets; i < given)
      fail_at(kOffsetPastEnd, i, offsets[i], size);
    if (offsets[count] != size) fail_at(kLastOffset, count, offsets[count], size);
    offsets_ = device.fetch(complete);
    return count;
  }

  const BagAttributes& attributes_;
  Tensor ids_, offsets_;
  MaybeTensor weights_;
  Shape bag_shape_;
};

template <class S>
std::vector<Table<S>> tables_of(const Device& device, const Tensors& weights) {
  std::vector<Table<S>> tables;
  int64_t column = 0;
  for (const Tensor& weight : weights) {
    const Shape shape = shape_like(weight, "weight", {kAny, kAny});
    require(shape[0] <= kMaxRows, "weight may have at most ", kMaxRows, " rows, got ", shape[0]);
    tables.push_back({device.data<S>(weight, "weight"), shape[0], shape[1], column});
    column += shape[1];
  }
  return tables;
}

// Calls body(S{}, problem), for the tables' storage type S.
template <class Body>
void with_problem(const Batch& batch, const Tensors& tables, const Body& body) {
  dispatch_floats_and_halves(tables[0], "weight", [&](auto type) {
    body(type, batch.problem(tables_of<decltype(type)>(batch.device, tables)));
  });
}

// The ops share their first four inputs.
inline Names inputs(const std::string& table, Names own = {}) {
  own.insert(own.begin(), {table, Optional("PerSampleWeights"), "X", Optional("Offsets")});
  return own;
}

}  // namespace paddle_ext::embedding_bag
