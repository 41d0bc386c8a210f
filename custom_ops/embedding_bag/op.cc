#include "embedding_bag/batch.h"

namespace paddle_ext::embedding_bag {
namespace {

constexpr char kQuantizedName[] = "quantized_embedding_bag";

struct LookupAttributes : BagAttributes {
  double max_norm, norm_type;

  template <class Visit>
  void each(Visit visit) {
    BagAttributes::each(visit);
    visit("max_norm", max_norm);
    visit("norm_type", norm_type);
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

template <bool kTrusted>
Tensors tables_forward(const LookupAttributes& attributes, const Tensors& tables, const MaybeTensor& weights,
                       const Tensor& x, const MaybeTensor& offsets) {
  const Batch batch(Device(tables.at(0)), attributes, tables.size(), weights, x, offsets);
  Tensors outputs;
  with_problem(batch, tables, [&](auto type, auto problem) {
    if (attributes.max_norm < kInfinity<double>) {
      require(tables.size() == 1, "max_norm takes one table, got ", tables.size());
      batch.device.require_here(tables[0], "weight");
      run(batch.device, Renorm<decltype(type)>{problem, attributes.max_norm, attributes.norm_type});
      declare_write(tables[0]);
    }
    batch.look_up(problem, outputs, kTrusted);
  });
  return outputs;
}

template <bool kTrusted>
Tensors forward(const LookupAttributes& attributes, const Tensor& table, const MaybeTensor& weights,
                const Tensor& x, const MaybeTensor& offsets) {
  return tables_forward<kTrusted>(attributes, {table}, weights, x, offsets);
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
  return sent_back(grads, {table, weights});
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
  const Table<uint8_t> bytes = tables_of<uint8_t>(batch.device, {table})[0];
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
  const Batch batch(Device(table), attributes, 1, weights, x, offsets);
  Tensors outputs;
  with_quantized(batch, attributes, table, [&](auto problem) { batch.look_up(problem, outputs); });
  return {outputs[0]};
}

Tensors quantized_backward(const QuantizedAttributes& attributes, const Tensor& table,
                           const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets,
                           const Tensor& out_grad) {
  const Batch batch(Device(table), attributes, 1, weights, x, offsets);
  Tensors grads;
  with_quantized(batch, attributes, table,
                 [&](auto problem) { batch.append_weights_grad(problem, out_grad, grads); });
  return sent_back(grads, {weights});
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

const std::string kWeightsGrad = Grad(Optional("PerSampleWeights"));

template <bool kTrusted>
Registration lookup(const char* name) {
  return {{name,
           inputs("Weight"),
           {"Out", "Winners"},
           binding<kName, forward<kTrusted>>(),
           infer<shapes, LookupAttributes>,
           infer<dtypes>},
          {inputs("Weight", {"Winners", Grad("Out")}),
           {Grad("Weight"), kWeightsGrad},
           binding<kName, backward>()}};
}

const Registration embedding_bag_op = lookup<false>(kName),
                   trusted_op = lookup<true>("embedding_bag_trusted");

const Registration quantized_op({kQuantizedName,
                                 inputs("Weight"),
                                 {"Out"},
                                 binding<kQuantizedName, quantized_forward>(),
                                 infer<quantized_shapes, QuantizedAttributes>,
                                 infer<fixed_dtypes<DType::FLOAT32>>},
                                {inputs("Weight", {Grad("Out")}),
                                 {kWeightsGrad},
                                 binding<kQuantizedName, quantized_backward>()});

// For eager row-sparse training, with the ops in op_rows.cc.
const Registration tables_op({"embedding_bag_tables",
                              inputs(paddle::Vec("Weights")),
                              {"Out", "Winners"},
                              binding<kName, tables_forward<false>>()});

}  // namespace
}  // namespace paddle_ext::embedding_bag
