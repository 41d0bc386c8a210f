#include "bridge/op.h"

#include <algorithm>

#include "embedding_bag/embedding_bag.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/selected_rows.h"

namespace paddle_ext::embedding_bag {
namespace {

constexpr char kName[] = "embedding_bag", kQuantizedName[] = "quantized_embedding_bag";

// One call's ids and offsets, checked, as int64 with the last offset.
class Batch {
 public:
  Batch(const Device& on, const Tensor& x, const MaybeTensor& offsets, const MaybeTensor& weights,
        int64_t tables, const std::string& mode, int64_t padding, bool include_last_offset)
      : device(on), ids_(on.indices(x, "x")), weights_(weights) {
    const int64_t size = ids_.numel();
    require(size <= kMaxItems, "x may hold at most ", kMaxItems, " ids, got ", size);
    // Paddle hands over an empty optional input as an absent one.
    const bool flat = offsets || ids_.dims().size() == 1;
    const Tensor complete =
        flat ? given_offsets(offsets ? *offsets : kCpu.empty({0}, DType::INT64), include_last_offset)
             : regular_offsets();
    const int64_t count = complete.numel() - 1;
    require(tables > 0 && count % tables == 0, "offsets must have ", tables, " * batch + 1 entries, got ",
            count + 1);
    if (flat || tables > 1) bag_shape_ = {count / tables};
    offsets_ = device.indices(complete, "offsets");
    bags = {device.data<int64_t>(ids_, "x"),
            device.data<int64_t>(offsets_, "offsets"),
            tables,
            count / tables,
            size,
            padding,
            choose<Mode>("mode", mode, {"sum", "mean", "sqrtn", "max", "min"})};
    require(!present(weights) || !bags.picks_winners(), "per_sample_weights cannot be used with mode '", mode,
            "'");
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
  void look_up(const Problem<S>& p, bool keep_winners, Tensors& outputs) const {
    const Shape shape = out_shape(p.width);
    run_kernel<S>(Forward<S>{p, device.output<Value<S>>(outputs, shape),
                             device.output<int32_t>(outputs, shape, keep_winners && bags.picks_winners())});
  }

  template <class S>
  void append_weights_grad(const Problem<S>& p, const Tensor& out_grad, bool wanted, Tensors& grads) const {
    const WeightsBackward<S> args{
        p, device.data<Value<S>>(out_grad, "the output's gradient", out_shape(p.width)),
        device.output<Wide<S>>(grads, ids_.shape(), wanted)};
    if (args.weights_grad && args.problem.weights) run_kernel<S>(args);
  }

  template <class S>
  Upstream<S> upstream(const Problem<S>& p, const Tensor& out_grad, const Tensor& winners, bool by_frequency,
                       double scale) const {
    const Shape shape = out_shape(p.width);
    return {p, device.data<S>(out_grad, "the output's gradient", shape),
            bags.picks_winners() ? device.data<int32_t>(winners, "winners", shape) : nullptr, by_frequency,
            scale};
  }

  const Device device;
  Bags bags;

 private:
  // Quantised tables have no CUDA kernels.
  template <class S, class Args>
  void run_kernel(const Args& args) const {
    if constexpr (std::is_same_v<S, Value<S>>) {
      run(device, args);
    } else {
      run(args);
    }
  }

  static int64_t* new_offsets(Tensors& holder, int64_t count) {
    require(count <= kMaxItems, "there may be at most ", kMaxItems, " bags, got ", count);
    return kCpu.output<int64_t>(holder, {count + 1});
  }

  Tensor regular_offsets() {
    bag_shape_ = ids_.shape();
    require(bag_shape_.size() > 1, "x must have shape [..., bag] when there are no offsets, got ",
            bag_shape_);
    const int64_t length = bag_shape_.back();
    bag_shape_.pop_back();
    int64_t count = 1;
    for (int64_t size : bag_shape_) count = checked_product(count, size);
    Tensors complete;
    int64_t* offsets = new_offsets(complete, count);
    for (int64_t bag = 0; bag <= count; ++bag) offsets[bag] = bag * length;
    return complete[0];
  }

  Tensor given_offsets(const Tensor& tensor, bool include_last) const {
    const int64_t size = shape_like(ids_, "x", {kAny})[0], given = shape_like(tensor, "offsets", {kAny})[0];
    require(given > 0 || (size == 0 && !include_last), "offsets is empty, with ", size, " ids",
            include_last ? " and include_last_offset" : "");
    const int64_t count = given - include_last;
    Tensors complete;
    int64_t* offsets = new_offsets(complete, count);
    offsets[count] = size;
    std::copy_n(kCpu.data<int64_t>(kCpu.indices(tensor, "offsets"), "offsets"), given, offsets);
    require(offsets[0] == 0, "offsets[0] must be 0, got ", offsets[0]);
    if (const int64_t i = std::is_sorted_until(offsets, offsets + given) - offsets; i < given) {
      fail(Error::kValue, "offsets must not decrease, but offsets[", i, "] = ", offsets[i], " follows ",
           offsets[i - 1]);
    }
    if (const int64_t i = std::upper_bound(offsets, offsets + given, size) - offsets; i < given) {
      fail(Error::kValue, "offsets[", i, "] = ", offsets[i], " is past the ", size, " ids");
    }
    require(offsets[count] == size, "the last of offsets is ", offsets[count], ", which leaves ",
            size - offsets[count], " of ", size, " ids in no bag");
    return complete[0];
  }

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

// Calls body(batch, problem).
template <class Body>
void with_problem(const Tensors& tables, const Tensor& x, const MaybeTensor& offsets,
                  const MaybeTensor& weights, const std::string& mode, int64_t padding,
                  bool include_last_offset, const Body& body) {
  const Batch batch(Device(tables.at(0)), x, offsets, weights, tables.size(), mode, padding,
                    include_last_offset);
  dispatch_floats_and_halves(tables[0], "weight", [&](auto type) {
    body(batch, batch.problem(tables_of<decltype(type)>(batch.device, tables)));
  });
}

// The ops share these attributes, and add their own after them.
#define BAG_ATTRIBUTES                                                                             \
  const std::string &mode, int64_t padding, bool include_last, [[maybe_unused]] bool by_frequency, \
      int needs_grad
Names attributes(Names own) {
  own.insert(own.begin(), {"mode: std::string", "padding_idx: int64_t", "include_last_offset: bool",
                           "scale_grad_by_freq: bool", "needs_grad: int"});
  return own;
}

Tensors tables_forward(const Tensors& tables, const MaybeTensor& weights, const Tensor& x,
                       const MaybeTensor& offsets, BAG_ATTRIBUTES, int64_t max_norm, int64_t norm_type) {
  Tensors outputs;
  with_problem(tables, x, offsets, weights, mode, padding, include_last,
               [&](const Batch& batch, auto problem) {
                 using S = std::remove_pointer_t<decltype(problem.tables->data)>;
                 if (real(max_norm) < kInfinity<double>) {
                   require(batch.device.is_cpu(), "max_norm has no CUDA kernel");
                   run(Renorm<S>{problem, real(max_norm), real(norm_type)});
                 }
                 batch.look_up(problem, needs(needs_grad, 0), outputs);
               });
  return outputs;
}

Tensors forward(const Tensor& table, const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets,
                BAG_ATTRIBUTES, int64_t max_norm, int64_t norm_type) {
  return tables_forward({table}, weights, x, offsets, mode, padding, include_last, by_frequency, needs_grad,
                        max_norm, norm_type);
}

Tensors backward(const Tensor& table, const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets,
                 const Tensor& winners, const Tensor& out_grad, BAG_ATTRIBUTES, int64_t, int64_t) {
  Tensors grads;
  with_problem(
      {table}, x, offsets, weights, mode, padding, include_last, [&](const Batch& batch, auto problem) {
        using S = std::remove_pointer_t<decltype(problem.tables->data)>;
        if (S* table_grad = batch.device.output<S>(grads, table.shape(), needs(needs_grad, 0))) {
          run(batch.device,
              DenseBackward<S>{batch.upstream(problem, out_grad, winners, by_frequency, 1), table_grad});
        }
        batch.append_weights_grad(problem, out_grad, needs(needs_grad, 1), grads);
      });
  return grads;
}

// Appends the touched rows and their gradients, table after table and flattened, and each table's count.
template <class S>
void append_row_gradients(const Upstream<S>& upstream, Tensors& grads) {
  struct Context {
    const Problem<S>& problem;
    Tensors& grads;
  } context{upstream.problem, grads};
  const auto reserve = [](void* erased, const int64_t* counts, RowsOutput<S>* outputs) {
    const auto& [problem, tensors] = *static_cast<Context*>(erased);
    const int64_t tables = problem.bags.tables;
    int64_t rows = 0, values = 0;
    for (int64_t t = 0; t < tables; ++t) rows += counts[t], values += counts[t] * problem.tables[t].dim;
    // Never empty, which older Paddles refuse.
    RowsOutput<S> next{kCpu.output<int64_t>(tensors, {greater(1, rows)}),
                       kCpu.output<S>(tensors, {greater(1, values)})};
    std::copy_n(counts, tables, kCpu.output<int64_t>(tensors, {tables}));
    for (int64_t t = 0; t < tables; ++t) {
      outputs[t] = next;
      next = {next.rows + counts[t], next.values + counts[t] * problem.tables[t].dim};
    }
  };
  run(RowsBackward<S>{upstream, reserve, &context});
}

Tensors tables_backward(const Tensors& tables, const MaybeTensor& weights, const Tensor& x,
                        const MaybeTensor& offsets, const Tensor& winners, const Tensor& out_grad,
                        BAG_ATTRIBUTES, int64_t scale) {
  Tensors grads;
  with_problem(
      tables, x, offsets, weights, mode, padding, include_last, [&](const Batch& batch, auto problem) {
        require(batch.device.is_cpu(), "row-sparse gradients have no CUDA kernel");
        batch.append_weights_grad(problem, out_grad, needs(needs_grad, 1), grads);
        if (!needs(needs_grad, 0)) problem.bags.batch = 0;
        append_row_gradients(batch.upstream(problem, out_grad, winners, by_frequency, real(scale)), grads);
      });
  return grads;
}

Tensors tables_update(const Tensors& tables, const MaybeTensor& weights, const Tensor& x,
                      const MaybeTensor& offsets, const Tensor& winners, const Tensor& out_grad,
                      const Tensors& accumulators, BAG_ATTRIBUTES, int64_t scale, const std::string& name,
                      int64_t learning_rate, const Shape& frozen) {
  Tensors grads;
  with_problem(
      tables, x, offsets, weights, mode, padding, include_last, [&](const Batch& batch, auto problem) {
        using S = std::remove_pointer_t<decltype(problem.tables->data)>;
        require(batch.device.is_cpu(), "fused optimizers have no CUDA kernel");
        const auto optimizer = choose<Optimizer>("optimizer", name, {"sgd", "adagrad", "rowwise_adagrad"});
        std::vector<Wide<S>*> states;
        for (size_t t = 0; t < tables.size() && optimizer != Optimizer::kSgd; ++t) {
          const Shape shape =
              optimizer == Optimizer::kAdagrad ? tables[t].shape() : Shape{problem.tables[t].rows};
          states.push_back(kCpu.data<Wide<S>>(accumulators.at(t), "accumulators", shape));
        }
        std::vector<Table<S>> trained(problem.tables, problem.tables + tables.size());
        for (int64_t t : frozen) trained.at(t).data = nullptr;
        auto upstream = batch.upstream(problem, out_grad, winners, by_frequency, real(scale));
        batch.append_weights_grad(problem, out_grad, needs(needs_grad, 1), grads);  // Before the rows change.
        upstream.problem.tables = trained.data();
        run(FusedUpdate<S>{upstream, optimizer, real(learning_rate), states.data()});
      });
  return grads;
}

// Fills `target`, which Python made: an op cannot output SelectedRows, and setting them from Python is slow.
Tensors fill_selected_rows(const Tensor& target, const Tensor& rows, const Tensor& values, int64_t height) {
  if (!target.is_selected_rows()) fail(Error::kType, "target must be SelectedRows");
  const int64_t count = shape_like(values, "values", {kAny, kAny})[0];
  const int64_t* ids = kCpu.data<int64_t>(rows, "rows", {count});
  auto* selected = static_cast<phi::SelectedRows*>(target.impl().get());
  selected->mutable_rows()->assign(ids, ids + count);
  selected->set_height(height);
  *selected->mutable_value() = *static_cast<const phi::DenseTensor*>(values.impl().get());
  return {kCpu.empty({1}, DType::BOOL)};
}

// Calls body(batch, problem).
template <class Body>
void with_quantized(const Tensor& table, const MaybeTensor& weights, const Tensor& x,
                    const MaybeTensor& offsets, const std::string& mode, int64_t padding, bool include_last,
                    int bits, int64_t dim, const Body& body) {
  require((bits == 8 || bits == 4) && within(dim, kMaxItems), "bits must be 8 or 4 and dim small, got ", bits,
          " and ", dim);
  const Batch batch(kCpu, x, offsets, weights, 1, mode, padding, include_last);
  shape_like(table, "weight", {kAny, quantized_row_bytes(dim, bits)});
  const Table<uint8_t> bytes = tables_of<uint8_t>(kCpu, {table})[0];
  const auto as = [&](auto codes) {
    using S = decltype(codes);
    body(batch, batch.problem(std::vector<Table<S>>{{reinterpret_cast<S*>(bytes.data), bytes.rows, dim, 0}}));
  };
  bits == 8 ? as(Codes<8>{}) : as(Codes<4>{});
}

Tensors quantized_forward(const Tensor& table, const MaybeTensor& weights, const Tensor& x,
                          const MaybeTensor& offsets, BAG_ATTRIBUTES, int bits, int64_t dim) {
  Tensors outputs;
  with_quantized(
      table, weights, x, offsets, mode, padding, include_last, bits, dim,
      [&](const Batch& batch, auto problem) { batch.look_up(problem, needs(needs_grad, 0), outputs); });
  return {outputs[0]};
}

Tensors quantized_backward(const Tensor& table, const MaybeTensor& weights, const Tensor& x,
                           const MaybeTensor& offsets, const Tensor& out_grad, BAG_ATTRIBUTES, int bits,
                           int64_t dim) {
  Tensors grads;
  with_quantized(table, weights, x, offsets, mode, padding, include_last, bits, dim,
                 [&](const Batch& batch, auto problem) {
                   batch.append_weights_grad(problem, out_grad, needs(needs_grad, 1), grads);
                 });
  return grads;
}

Shape infer_out_shape(const Shapes& inputs, const Attributes& given, int64_t width) {
  Shape out = inputs[2];
  if (out.size() < 2) {
    const int64_t offsets = size_at(inputs[3], 0);
    return {offsets < 0 ? -1 : greater(0, offsets - attribute<bool>(given, 2)), width};
  }
  out.back() = width;
  return out;
}

Shapes shapes(const Shapes& inputs, const VectorShapes&, const Attributes& given) {
  return {infer_out_shape(inputs, given, size_at(inputs[0], 1)), {-1}};
}
DTypes dtypes(const DTypes& inputs, const VectorDTypes&, const Attributes&) {
  return {inputs[0], DType::INT32};
}

Shapes quantized_shapes(const Shapes& inputs, const VectorShapes&, const Attributes& given) {
  return {infer_out_shape(inputs, given, attribute<int64_t>(given, 6))};
}

Names inputs(const std::string& table, Names own = {}) {
  own.insert(own.begin(), {table, Optional("PerSampleWeights"), "X", Optional("Offsets")});
  return own;
}

const Names kLookupAttributes = attributes({"max_norm: int64_t", "norm_type: int64_t"});
const std::string kTables = paddle::Vec("Weights"), kWeightsGrad = Grad(Optional("PerSampleWeights"));

const Registration registrations[] = {
    {{kName,
      inputs("Weight"),
      {"Out", "Winners"},
      kLookupAttributes,
      guarded<kName, forward>,
      shapes,
      dtypes},
     {inputs("Weight", {"Winners", Grad("Out")}), {Grad("Weight"), kWeightsGrad}, guarded<kName, backward>}},
    {{kQuantizedName,
      inputs("Weight"),
      {"Out"},
      attributes({"bits: int", "dim: int64_t"}),
      guarded<kQuantizedName, quantized_forward>,
      quantized_shapes,
      fixed_dtypes<DType::FLOAT32>},
     {inputs("Weight", {Grad("Out")}), {kWeightsGrad}, guarded<kQuantizedName, quantized_backward>}},
    // The rest serve eager row-sparse training, and never appear in a captured graph.
    Registration({"embedding_bag_tables",
                  inputs(kTables),
                  {"Out", "Winners"},
                  kLookupAttributes,
                  guarded<kName, tables_forward>}),
    Registration({"embedding_bag_rows",
                  inputs(kTables, {"Winners", "Upstream"}),
                  {"WeightsGrad", "Rows", "Values", "Counts"},
                  attributes({"scale: int64_t"}),
                  guarded<kName, tables_backward>}),
    Registration({"embedding_bag_update",
                  inputs(kTables, {"Winners", "Upstream", paddle::Vec("Accumulators")}),
                  {"WeightsGrad"},
                  attributes({"scale: int64_t", "optimizer: std::string", "learning_rate: int64_t",
                              "frozen: std::vector<int64_t>"}),
                  guarded<kName, tables_update>}),
    Registration({"embedding_bag_selected_rows",
                  {"Target", "Rows", "Values"},
                  {"Nothing"},
                  {"height: int64_t"},
                  guarded<kName, fill_selected_rows>})};

}  // namespace
}  // namespace paddle_ext::embedding_bag
