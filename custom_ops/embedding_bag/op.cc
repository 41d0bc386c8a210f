// The ops on one table.
#include "embedding_bag/batch.h"

namespace paddle_ext::embedding_bag {
namespace {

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
Tensors forward(const LookupAttributes& attributes, const Tensor& table, const MaybeTensor& weights,
                const Tensor& x, const MaybeTensor& offsets) {
  const Batch batch(Device(table), attributes.layout(), weights, x, offsets);
  return look_up(batch, {table}, attributes.max_norm, attributes.norm_type, kTrusted);
}

Tensors backward(const LookupAttributes& attributes, const Tensor& table, const MaybeTensor& weights,
                 const Tensor& x, const MaybeTensor& offsets, const Tensor& winners, const Tensor& out_grad) {
  const Batch batch(Device(table), attributes.layout(), weights, x, offsets);
  Tensors grads;
  with_problem(batch, {table}, [&](auto type, const auto& problem) {
    using S = decltype(type);
    if (S* table_grad = batch.device.output<S>(grads, table.shape(), attributes.needs_grad[kTable])) {
      run(batch.device,
          DenseBackward<S>{batch.upstream(problem, out_grad, winners, /*scale=*/1), {table_grad}});
    }
    batch.append_weights_grad(problem, out_grad, grads);
  });
  return sent_back(grads, {table, weights});
}

Tensors quantized_forward(const QuantizedAttributes& attributes, const Tensor& table,
                          const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets) {
  const Batch batch(Device(table), attributes.layout(), weights, x, offsets);
  Tensors outputs;
  with_quantized(batch, {table}, attributes.bits, {attributes.dim},
                 [&](const auto& p) { batch.look_up(p, outputs); });
  return {outputs[0]};
}

Tensors quantized_backward(const QuantizedAttributes& attributes, const Tensor& table,
                           const MaybeTensor& weights, const Tensor& x, const MaybeTensor& offsets,
                           const Tensor& out_grad) {
  const Batch batch(Device(table), attributes.layout(), weights, x, offsets);
  Tensors grads;
  with_quantized(batch, {table}, attributes.bits, {attributes.dim},
                 [&](const auto& p) { batch.append_weights_grad(p, out_grad, grads); });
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
Registration register_lookup(const char* name) {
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

const Registration embedding_bag_op = register_lookup<false>(kName),
                   trusted_op = register_lookup<true>("embedding_bag_trusted");

const Registration quantized_op({kQuantizedName,
                                 inputs("Weight"),
                                 {"Out"},
                                 binding<kQuantizedName, quantized_forward>(),
                                 infer<quantized_shapes, QuantizedAttributes>,
                                 infer<fixed_dtypes<DType::FLOAT32>>},
                                {inputs("Weight", {Grad("Out")}),
                                 {kWeightsGrad},
                                 binding<kQuantizedName, quantized_backward>()});

}  // namespace
}  // namespace paddle_ext::embedding_bag
