#include "embedding_bag/batch.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/selected_rows.h"

namespace paddle_ext::embedding_bag {
namespace {

constexpr char kName[] = "embedding_bag", kQuantizedName[] = "quantized_embedding_bag";

struct LookupAttributes : BagAttributes {
  double max_norm, norm_type;

  template <class Visit>
  void each(Visit visit) {
    BagAttributes::each(visit);
    visit("max_norm", max_norm);
    visit("norm_type", norm_type);
  }
};

struct RowsAttributes : BagAttributes {
  double scale;

  template <class Visit>
  void each(Visit visit) {
    BagAttributes::each(visit);
    visit("scale", scale);
  }
};

struct UpdateAttributes : RowsAttributes {
  std::string optimizer;
  double learning_rate;
  std::vector<int64_t> frozen;

  template <class Visit>
  void each(Visit visit) {
    RowsAttributes::each(visit);
    visit("optimizer", optimizer);
    visit("learning_rate", learning_rate);
    visit("frozen", frozen);
  }
};

struct SelectedRowsAttributes {
  int64_t height;

  template <class Visit>
  void each(Visit visit) {
    visit("height", height);
  }
};

struct QuantizedAttributes : BagAttributes {
  int bits;
  int64_t dim;

  template <class Visit>
  void each(Visit visit) {
    BagAttributes::each(visit);
    visit("bits", bits);
    visit("dim", dim);
  }
};

// Calls body(S{}, problem), for the tables' storage type S.
template <class Body>
void with_problem(const Batch& batch, const Tensors& tables, const Body& body) {
  dispatch_floats_and_halves(tables[0], "weight", [&](auto type) {
    body(type, batch.problem(tables_of<decltype(type)>(batch.device, tables)));
  });
}

Tensors tables_forward(const LookupAttributes& attributes, const Tensors& tables, const MaybeTensor& weights,
                       const Tensor& x, const MaybeTensor& offsets) {
  const Batch batch(Device(tables.at(0)), attributes, tables.size(), weights, x, offsets);
  Tensors outputs;
  with_problem(batch, tables, [&](auto type, auto problem) {
    if (attributes.max_norm < kInfinity<double>) {
      require(batch.device.is_cpu(), "max_norm has no CUDA kernel");
      run(Renorm<decltype(type)>{problem, attributes.max_norm, attributes.norm_type});
    }
    batch.look_up(problem, outputs);
  });
  return outputs;
}

Tensors forward(const LookupAttributes& attributes, const Tensor& table, const MaybeTensor& weights,
                const Tensor& x, const MaybeTensor& offsets) {
  return tables_forward(attributes, {table}, weights, x, offsets);
}

Tensors backward(const LookupAttributes& attributes, const Tensor& table, const MaybeTensor& weights,
                 const Tensor& x, const MaybeTensor& offsets, const Tensor& winners, const Tensor& out_grad) {
  const Batch batch(Device(table), attributes, 1, weights, x, offsets);
  Tensors grads;
  with_problem(batch, {table}, [&](auto type, auto problem) {
    using S = decltype(type);
    if (S* table_grad = batch.device.output<S>(grads, table.shape(), attributes.needs_grad[kTable])) {
      run(batch.device,
          DenseBackward<S>{batch.upstream(problem, out_grad, winners, /*scale=*/1), table_grad});
    }
    batch.append_weights_grad(problem, out_grad, grads);
  });
  return grads;
}

// Appends the touched rows and their gradients, table after table and flattened, and each table's count.
template <class S>
void append_row_gradients(const Upstream<S>& upstream, Tensors& grads) {
  struct Destination {
    const Problem<S>& problem;
    Tensors& grads;
  } destination{upstream.problem, grads};
  const auto reserve = [](void* erased, const int64_t* counts, RowsOutput<S>* outputs) {
    const auto& [problem, tensors] = *static_cast<Destination*>(erased);
    const int64_t tables = problem.bags.tables;
    int64_t rows = 0, values = 0;
    for (int64_t t = 0; t < tables; ++t) {
      rows += counts[t];
      values += counts[t] * problem.tables[t].dim;
    }
    // Never empty, which older Paddles refuse.
    RowsOutput<S> next{kCpu.output<int64_t>(tensors, {greater(1, rows)}),
                       kCpu.output<S>(tensors, {greater(1, values)})};
    *next.rows = 0;
    *next.values = {};
    std::copy_n(counts, tables, kCpu.output<int64_t>(tensors, {tables}));
    for (int64_t t = 0; t < tables; ++t) {
      outputs[t] = next;
      next = {next.rows + counts[t], next.values + counts[t] * problem.tables[t].dim};
    }
  };
  run(RowsBackward<S>{upstream, reserve, &destination});
}

Tensors tables_backward(const RowsAttributes& attributes, const Tensors& tables, const MaybeTensor& weights,
                        const Tensor& x, const MaybeTensor& offsets, const Tensor& winners,
                        const Tensor& out_grad) {
  const Batch batch(kCpu, attributes, tables.size(), weights, x, offsets);
  Tensors grads;
  with_problem(batch, tables, [&](auto, auto problem) {
    batch.append_weights_grad(problem, out_grad, grads);
    if (!attributes.needs_grad[kTable]) problem.bags.batch = 0;  // So that no row is touched.
    append_row_gradients(batch.upstream(problem, out_grad, winners, attributes.scale), grads);
  });
  return grads;
}

Tensors tables_update(const UpdateAttributes& attributes, const Tensors& tables, const MaybeTensor& weights,
                      const Tensor& x, const MaybeTensor& offsets, const Tensor& winners,
                      const Tensor& out_grad, const Tensors& accumulators) {
  const Batch batch(kCpu, attributes, tables.size(), weights, x, offsets);
  const auto optimizer =
      choose<Optimizer>("optimizer", attributes.optimizer, {"sgd", "adagrad", "rowwise_adagrad"});
  Tensors grads;
  with_problem(batch, tables, [&](auto type, auto problem) {
    using S = decltype(type);
    std::vector<Wide<S>*> states;
    for (size_t t = 0; t < tables.size() && optimizer != Optimizer::kSgd; ++t) {
      const Shape shape =
          optimizer == Optimizer::kAdagrad ? tables[t].shape() : Shape{problem.tables[t].rows};
      states.push_back(kCpu.data<Wide<S>>(accumulators.at(t), "accumulators", shape));
    }
    std::vector<Table<S>> trained(problem.tables, problem.tables + tables.size());
    for (int64_t t : attributes.frozen) {
      require(within(t, trained.size()), "frozen holds ", t, ", which is not one of the ", trained.size(),
              " tables");
      trained[t].data = nullptr;
    }
    auto upstream = batch.upstream(problem, out_grad, winners, attributes.scale);
    batch.append_weights_grad(problem, out_grad, grads);  // Before the rows change.
    upstream.problem.tables = trained.data();
    run(FusedUpdate<S>{upstream, optimizer, attributes.learning_rate, states.data()});
  });
  return grads;
}

// Fills `target`, which Python made: an op cannot output SelectedRows, and setting them from Python is slow.
Tensors fill_selected_rows(const SelectedRowsAttributes& attributes, const Tensor& target, const Tensor& rows,
                           const Tensor& values) {
  if (!target.is_selected_rows()) fail(Error::kType, "target must be SelectedRows");
  const int64_t count = shape_like(values, "values", {kAny, kAny})[0];
  const int64_t* ids = kCpu.data<int64_t>(rows, "rows", {count});
  auto* selected = static_cast<phi::SelectedRows*>(target.impl().get());
  selected->mutable_rows()->assign(ids, ids + count);
  selected->set_height(attributes.height);
  *selected->mutable_value() = *static_cast<const phi::DenseTensor*>(values.impl().get());
  return {kCpu.empty({1}, DType::BOOL)};
}

// Calls body(problem).
template <class Body>
void with_quantized(const Batch& batch, const QuantizedAttributes& attributes, const Tensor& table,
                    const Body& body) {
  const int bits = attributes.bits;
  const int64_t dim = attributes.dim;
  require((bits == 8 || bits == 4) && within(dim, kMaxItems), "bits must be 8 or 4 and dim small, got ", bits,
          " and ", dim);
  shape_like(table, "weight", {kAny, quantized_row_bytes(dim, bits)});
  const Table<uint8_t> bytes = tables_of<uint8_t>(kCpu, {table})[0];
  const auto run_as = [&](auto codes) {
    using S = decltype(codes);
    body(batch.problem(std::vector<Table<S>>{{reinterpret_cast<S*>(bytes.data), bytes.rows, dim, 0}}));
  };
  if (bits == 8) {
    run_as(Codes<8>{});
  } else {
    run_as(Codes<4>{});
  }
}

Tensors quantized_forward(const QuantizedAttributes& attributes, const Tensor& table,
                          const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets) {
  const Batch batch(kCpu, attributes, 1, weights, x, offsets);
  Tensors outputs;
  with_quantized(batch, attributes, table, [&](auto problem) { batch.look_up(problem, outputs); });
  return {outputs[0]};
}

Tensors quantized_backward(const QuantizedAttributes& attributes, const Tensor& table,
                           const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets,
                           const Tensor& out_grad) {
  const Batch batch(kCpu, attributes, 1, weights, x, offsets);
  Tensors grads;
  with_quantized(batch, attributes, table,
                 [&](auto problem) { batch.append_weights_grad(problem, out_grad, grads); });
  return grads;
}

Shape out_shape(const BagAttributes& attributes, const Shapes& inputs, int64_t width) {
  Shape out = inputs[kIds];
  if (out.size() >= 2) {
    out.back() = width;
    return out;
  }
  const int64_t offsets = size_at(inputs[kOffsets], 0);
  if (offsets < 0) return {-1, width};
  return {attributes.include_last_offset ? greater(0, offsets - 1) : offsets, width};
}

Shapes shapes(const LookupAttributes& attributes, const Shapes& inputs) {
  return {out_shape(attributes, inputs, size_at(inputs[kTable], 1)), {-1}};
}

DTypes dtypes(const DTypes& inputs) { return {inputs[kTable], DType::INT32}; }

Shapes quantized_shapes(const QuantizedAttributes& attributes, const Shapes& inputs) {
  return {out_shape(attributes, inputs, attributes.dim)};
}

// The ops share their first four inputs.
Names inputs(const std::string& table, Names own = {}) {
  own.insert(own.begin(), {table, Optional("PerSampleWeights"), "X", Optional("Offsets")});
  return own;
}

const std::string kTables = paddle::Vec("Weights"), kWeightsGrad = Grad(Optional("PerSampleWeights"));

const Registration embedding_bag_op({kName,
                                     inputs("Weight"),
                                     {"Out", "Winners"},
                                     binding<kName, forward>(),
                                     infer<shapes, LookupAttributes>,
                                     infer<dtypes>},
                                    {inputs("Weight", {"Winners", Grad("Out")}),
                                     {Grad("Weight"), kWeightsGrad},
                                     binding<kName, backward>()});

const Registration quantized_op({kQuantizedName,
                                 inputs("Weight"),
                                 {"Out"},
                                 binding<kQuantizedName, quantized_forward>(),
                                 infer<quantized_shapes, QuantizedAttributes>,
                                 infer<fixed_dtypes<DType::FLOAT32>>},
                                {inputs("Weight", {Grad("Out")}),
                                 {kWeightsGrad},
                                 binding<kQuantizedName, quantized_backward>()});

// The rest serve eager row-sparse training, and never appear in a captured graph.
const Registration tables_op(
    {"embedding_bag_tables", inputs(kTables), {"Out", "Winners"}, binding<kName, tables_forward>()});

const Registration rows_op({"embedding_bag_rows",
                            inputs(kTables, {"Winners", "Upstream"}),
                            {"WeightsGrad", "Rows", "Values", "Counts"},
                            binding<kName, tables_backward>()});

const Registration update_op({"embedding_bag_update",
                              inputs(kTables, {"Winners", "Upstream", paddle::Vec("Accumulators")}),
                              {"WeightsGrad"},
                              binding<kName, tables_update>()});

const Registration selected_rows_op({"embedding_bag_selected_rows",
                                     {"Target", "Rows", "Values"},
                                     {"Nothing"},
                                     binding<kName, fill_selected_rows>()});

}  // namespace
}  // namespace paddle_ext::embedding_bag
