// The lookup of a whole collection, as one op.
#include "embedding_bag/batch.h"

namespace paddle_ext::embedding_bag {
namespace {

// An op may have only one list of gradients, and then no other. So any per-sample weights follow the tables
// in the list of operands.
struct Attributes : Layout {
  Shape frozen;  // Whether each table goes without a gradient.

  template <class Visit>
  void each(Visit visit) {
    Layout::each(visit);
    visit("frozen", frozen);
  }
};

struct QuantizedAttributes : Layout {
  int bits;
  Shape dims;

  template <class Visit>
  void each(Visit visit) {
    Layout::each(visit);
    visit("bits", bits);
    visit("dims", dims);
  }
};

struct Operands {
  Operands(const Attributes& attributes, const Tensors& all) : tables(all) {
    const size_t count = attributes.paddings.size();
    require(count > 0 && attributes.frozen.size() == count && within(all.size() - count, 2), "there must be ",
            count, " tables, and perhaps weights, got ", all.size(), " tensors");
    if (all.size() > count) weights = all.back();
    tables.resize(count);
  }

  Tensors tables;
  MaybeTensor weights;
};

Tensors forward(const Attributes& attributes, const Tensors& operands, const Tensor& x,
                const MaybeTensor& offsets) {
  const auto [tables, weights] = Operands(attributes, operands);
  const Batch batch(Device(tables[0]), attributes, weights, x, offsets);
  if (weights) shape_like(*weights, "per_sample_weights", x.shape());
  return look_up(batch, tables, kInfinity<double>, 2);
}

Tensors backward(const Attributes& attributes, const Tensors& operands, const Tensor& x,
                 const MaybeTensor& offsets, const Tensor& winners, const Tensor& out_grad) {
  const Operands given(attributes, operands);
  const Batch batch(Device(given.tables[0]), attributes, given.weights, x, offsets);
  Tensors grads;
  with_problem(batch, given.tables, [&](auto type, const auto& problem) {
    using S = decltype(type);
    std::vector<S*> table_grads;
    for (size_t t = 0; t < given.tables.size(); ++t) {
      const bool wanted = attributes.needs_grad[kTable] && !attributes.frozen[t];
      table_grads.push_back(batch.device.output<S>(grads, given.tables[t].shape(), wanted));
    }
    if (attributes.needs_grad[kTable])
      run(batch.device,
          DenseBackward<S>{batch.upstream(problem, out_grad, winners, /*scale=*/1), table_grads});
    if (given.weights) batch.append_weights_grad(problem, out_grad, grads);
  });
  return sent_back(grads, {operands.begin(), operands.end()});
}

Tensors quantized_forward(const QuantizedAttributes& attributes, const Tensors& tables,
                          const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets) {
  const Batch batch(Device(tables.at(0)), attributes, weights, x, offsets);
  Tensors outputs;
  with_quantized(batch, tables, attributes.bits, attributes.dims,
                 [&](const auto& p) { batch.look_up(p, outputs); });
  return {outputs[0]};
}

Tensors quantized_backward(const QuantizedAttributes& attributes, const Tensors& tables,
                           const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets,
                           const Tensor& out_grad) {
  const Batch batch(Device(tables.at(0)), attributes, weights, x, offsets);
  Tensors grads;
  with_quantized(batch, tables, attributes.bits, attributes.dims,
                 [&](const auto& p) { batch.append_weights_grad(p, out_grad, grads); });
  return sent_back(grads, {weights});
}

// The last of `inputs` is the offsets.
Shape out_shape(const Layout& layout, const Shapes& inputs, const Shape& dims) {
  int64_t width = 0;
  for (int64_t table : layout.features) width += size_at(dims, table);
  const int64_t bags = size_at(inputs.back(), 0) - layout.include_last_offset;
  return {bags < 0 ? -1 : bags / greater(1, layout.features.size()), width};
}

using Stored = std::vector<paddle::any>;

Shapes shapes(const Shapes& inputs, const std::vector<Shapes>& lists, const Stored& stored) {
  Shape dims;
  for (const Shape& table : lists.at(0)) dims.push_back(size_at(table, 1));
  return {out_shape(read_attributes<Attributes>(stored), inputs, dims), {-1}};
}

DTypes dtypes(const DTypes&, const std::vector<DTypes>& lists, const Stored&) {
  return {lists.at(0).at(0), DType::INT32};
}

Shapes quantized_shapes(const QuantizedAttributes& attributes, const Shapes& inputs) {
  return {out_shape(attributes, inputs, attributes.dims)};
}

const std::string kOperands = paddle::Vec("Operands"), kTables = paddle::Vec("Weights");

const Registration collection_op({"embedding_bag_collection",
                                  {kOperands, "X", Optional("Offsets")},
                                  {"Out", "Winners"},
                                  binding<kName, forward>(),
                                  shapes,
                                  dtypes},
                                 {{kOperands, "X", Optional("Offsets"), "Winners", Grad("Out")},
                                  {Grad(kOperands)},
                                  binding<kName, backward>()});

const Registration quantized_op({"quantized_embedding_bag_collection",
                                 inputs(kTables),
                                 {"Out"},
                                 binding<kQuantizedName, quantized_forward>(),
                                 infer<quantized_shapes, QuantizedAttributes>,
                                 infer<fixed_dtypes<DType::FLOAT32>>},
                                {inputs(kTables, {Grad("Out")}),
                                 {Grad(Optional("PerSampleWeights"))},
                                 binding<kQuantizedName, quantized_backward>()});

}  // namespace
}  // namespace paddle_ext::embedding_bag
