// What every binding of embedding_bag starts with: one call's tensors, checked, as the kernels' arguments.
#pragma once

#include <algorithm>
#include <utility>

#include "bridge/op.h"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {

inline constexpr char kName[] = "embedding_bag", kQuantizedName[] = "quantized_embedding_bag";

enum Input { kTable, kSampleWeights, kIds, kOffsets };

// The attributes of a collection's ops, which add their own after them.
struct Layout {
  Shape features, modes;  // By feature: its table, and its Mode's number.
  Shape paddings;         // By table.
  bool include_last_offset, scale_grad_by_freq;
  NeedsGrad needs_grad;

  template <class Visit>
  void each(Visit visit) {
    visit("features", features);
    visit("modes", modes);
    visit("paddings", paddings);
    visit("include_last_offset", include_last_offset);
    visit("scale_grad_by_freq", scale_grad_by_freq);
    visit("needs_grad", needs_grad);
  }
};

// The attributes that the ops on one table start with.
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

  Layout layout() const {
    const auto number = choose<int64_t>("mode", mode, {"sum", "mean", "sqrtn", "max", "min"});
    return {{0}, {number}, {padding_idx}, include_last_offset, scale_grad_by_freq, needs_grad};
  }
};

// One call's ids and offsets, as int64. Offsets are checked here if they are on the host, and else by a
// kernel.
class Batch {
 public:
  Batch(const Device& on, Layout given, const MaybeTensor& weights, const Tensor& x,
        const MaybeTensor& offsets)
      : device(on), layout(std::move(given)), ids_(on.indices(x, "x")), weights_(weights) {
    const int64_t size = ids_.numel(), features = layout.features.size();
    require(size <= kMaxItems, "x may hold at most ", kMaxItems, " ids, got ", size);
    // Paddle hands over an empty optional input as an absent one.
    const bool flat = offsets || ids_.shape().size() == 1;
    const int64_t count =
        flat ? take_offsets(offsets ? *offsets : kCpu.empty({0}, DType::INT64)) : take_regular_bags();
    require(features > 0 && count % features == 0, "offsets must have ", features,
            " * batch + 1 entries, got ", count + 1);
    if (flat || features > 1) bag_shape_ = {count / features};
    bags = {device.data<int64_t>(ids_, "x"),
            offsets_.defined() ? device.data<int64_t>(offsets_, "offsets") : nullptr,
            features,
            count / features,
            size,
            !offsets_.defined() || offsets_.numel() > count};
    require_if_given(layout.needs_grad[kSampleWeights], weights, "per_sample_weights", ids_.shape());
  }

  template <class S>
  Problem<S> problem(std::vector<Table<S>> tables) const {
    require(layout.modes.size() == layout.features.size() && layout.paddings.size() == tables.size(),
            "each feature must have a mode, and each table a padding");
    Problem<S> p{
        bags, std::move(tables), {}, device.data<Wide<S>>(weights_, "per_sample_weights", ids_.shape())};
    for (int64_t f = 0; f < bags.features; ++f) {
      const int64_t table = layout.features[f], mode = layout.modes[f];
      require(within(table, p.tables.size()) && within(mode, int(Mode::kMin) + 1), "feature ", f,
              " has the unknown table ", table, " or mode ", mode);
      p.add_feature(table, {layout.paddings[table], Mode(mode)});
    }
    require(!p.weights || !p.any(&Pooling::picks_winners),
            "per_sample_weights cannot be used with mode 'max' or 'min'");
    return p;
  }

  Shape out_shape(int64_t width) const {
    Shape shape = bag_shape_;
    shape.push_back(width);
    return shape;
  }

  // Appends the output and the winners.
  template <class S>
  void look_up(const Problem<S>& p, Tensors& outputs, bool trusted = false) const {
    const bool keeps_winners = layout.needs_grad[kTable] && p.any(&Pooling::picks_winners);
    const Shape shape = out_shape(p.width);
    const Forward<S> args{p, device.output<Value<S>>(outputs, shape),
                          device.output<int32_t>(outputs, shape, keeps_winners), trusted};
    if (keeps_winners && p.any(&Pooling::sums))
      device.zero(args.winners, outputs.back().numel() * sizeof(int32_t));
    run(device, args);
  }

  template <class S>
  void append_weights_grad(const Problem<S>& p, const Tensor& out_grad, Tensors& grads) const {
    const WeightsBackward<S> args{
        p, device.data<Value<S>>(out_grad, "the output's gradient", out_shape(p.width)),
        device.output<Wide<S>>(grads, ids_.shape(), layout.needs_grad[kSampleWeights])};
    if (!args.weights_grad) return;
    run(device, args);
  }

  template <class S>
  Upstream<S> upstream(const Problem<S>& p, const Tensor& out_grad, const Tensor& winners,
                       double scale) const {
    const Shape shape = out_shape(p.width);
    return {p, device.data<S>(out_grad, "the output's gradient", shape),
            p.any(&Pooling::picks_winners) ? device.data<int32_t>(winners, "winners", shape) : nullptr,
            layout.scale_grad_by_freq, scale};
  }

  const Device device;
  const Layout layout;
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
    const bool include_last = layout.include_last_offset;
    const int64_t size = shape_like(ids_, "x", {kAny})[0], given = shape_like(tensor, "offsets", {kAny})[0];
    require(given > 0 || (size == 0 && !include_last), "offsets is empty, with ", size, " ids",
            include_last ? " and include_last_offset" : "");
    const int64_t count = checked_count(include_last ? given - 1 : given);
    if (!device.is_cpu() && !tensor.is_cpu() && given > 0) {
      offsets_ = device.indices(tensor, "offsets");
      return count;
    }
    Tensor complete = kCpu.indices(tensor, "offsets");
    if (!include_last) {
      const Tensor starts = std::exchange(complete, kCpu.empty({count + 1}, DType::INT64));
      *std::copy_n(kCpu.data<int64_t>(starts, "offsets"), count, kCpu.data<int64_t>(complete, "offsets")) =
          size;
    }
    const int64_t* offsets = kCpu.data<int64_t>(complete, "offsets");
    if (offsets[0] != 0) fail_at(kFirstOffset, 0, offsets[0], size);
    if (const int64_t i = std::is_sorted_until(offsets, offsets + given) - offsets; i < given)
      fail_at(kDecreasingOffset, i, offsets[i], offsets[i - 1]);
    if (const int64_t i = std::upper_bound(offsets, offsets + given, size) - offsets; i < given)
      fail_at(kOffsetPastEnd, i, offsets[i], size);
    if (offsets[count] != size) fail_at(kLastOffset, count, offsets[count], size);
    offsets_ = device.fetch(complete);
    return count;
  }

  Tensor ids_, offsets_;
  MaybeTensor weights_;
  Shape bag_shape_;
};

template <class S>
std::vector<Table<S>> tables_of(const Device& device, const Tensors& weights) {
  std::vector<Table<S>> tables;
  for (const Tensor& weight : weights) {
    const Shape shape = shape_like(weight, "weight", {kAny, kAny});
    require(shape[0] <= kMaxRows, "weight may have at most ", kMaxRows, " rows, got ", shape[0]);
    tables.push_back({device.data<S>(weight, "weight"), shape[0], shape[1]});
  }
  return tables;
}

// Calls body(S{}, problem), for the tables' storage type S.
template <class Body>
void with_problem(const Batch& batch, const Tensors& tables, const Body& body) {
  dispatch_all_floats(tables[0], "weight", [&](auto type) {
    body(type, batch.problem(tables_of<decltype(type)>(batch.device, tables)));
  });
}

// Calls body(problem), for tables of the given widths.
template <class Body>
void with_quantized(const Batch& batch, const Tensors& tables, int bits, const Shape& dims,
                    const Body& body) {
  require((bits == 8 || bits == 4) && dims.size() == tables.size(),
          "bits must be 8 or 4, and each table have a dim, got ", bits, " and ", dims);
  const auto run_as = [&](auto codes) {
    using S = decltype(codes);
    std::vector<Table<S>> typed;
    for (const Table<uint8_t>& bytes : tables_of<uint8_t>(batch.device, tables)) {
      const int64_t dim = dims[typed.size()];
      require(within(dim, kMaxItems), "dim must be small, got ", dim);
      shape_like(tables[typed.size()], "weight", {kAny, quantized_row_bytes(dim, bits)});
      typed.push_back({reinterpret_cast<S*>(bytes.data), bytes.rows, dim});
    }
    body(batch.problem(std::move(typed)));
  };
  if (bits == 8) {
    run_as(Codes<8>{});
  } else {
    run_as(Codes<4>{});
  }
}

// Returns the output and the winners. An infinite max_norm rescales nothing.
inline Tensors look_up(const Batch& batch, const Tensors& tables, double max_norm, double norm_type,
                       bool trusted = false) {
  Tensors outputs;
  with_problem(batch, tables, [&](auto type, const auto& problem) {
    if (max_norm < kInfinity<double>) {
      require(tables.size() == 1 && batch.bags.features == 1, "max_norm takes one table, got ",
              tables.size());
      batch.device.require_here(tables[0], "weight");
      run(batch.device, Renorm<decltype(type)>{problem, max_norm, norm_type});
      declare_write(tables[0]);
    }
    batch.look_up(problem, outputs, trusted);
  });
  return outputs;
}

// The ops share their first four inputs.
inline Names inputs(const std::string& table, Names own = {}) {
  own.insert(own.begin(), {table, Optional("PerSampleWeights"), "X", Optional("Offsets")});
  return own;
}

}  // namespace paddle_ext::embedding_bag
