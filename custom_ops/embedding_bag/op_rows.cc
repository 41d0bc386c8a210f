// The ops of eager row-sparse training, which never appear in a captured graph.
#include "embedding_bag/batch.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/selected_rows.h"

namespace paddle_ext::embedding_bag {
namespace {

struct RowsAttributes : BagAttributes {
  double scale;

  template <class Visit>
  void each(Visit visit) {
    BagAttributes::each(visit);
    visit("scale", scale);
  }
};

struct StepAttributes : RowsAttributes {
  std::string optimizer;
  std::vector<double> learning_rates, l1, l2;  // By table, as are the numbers.
  std::vector<int64_t> numbers, frozen;

  template <class Visit>
  void each(Visit visit) {
    RowsAttributes::each(visit);
    visit("optimizer", optimizer);
    visit("learning_rates", learning_rates);
    visit("l1", l1);
    visit("l2", l2);
    visit("numbers", numbers);
    visit("frozen", frozen);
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

// Appends the touched rows and their gradients, table after table and flattened, and each table's count. The
// rows and counts are on the host.
template <class S>
void append_row_gradients(const Device& device, const Upstream<S>& upstream, Tensors& grads) {
  struct Destination {
    const Device& device;
    const Problem<S>& problem;
    Tensors& grads;
  } destination{device, upstream.problem, grads};
  const auto reserve = [](void* erased, const int64_t* counts, RowsOutput<S>* outputs) {
    const auto& [on, problem, tensors] = *static_cast<Destination*>(erased);
    const int64_t tables = problem.bags.tables;
    int64_t rows = 0, values = 0;
    for (int64_t t = 0; t < tables; ++t) {
      rows += counts[t];
      values += counts[t] * problem.tables[t].dim;
    }
    // Never empty, which older Paddles refuse.
    RowsOutput<S> next{kCpu.output<int64_t>(tensors, {greater(1, rows)}),
                       on.template output<S>(tensors, {greater(1, values)})};
    *next.rows = 0;
    if (values == 0) on.zero(next.values, sizeof(S));
    std::copy_n(counts, tables, kCpu.output<int64_t>(tensors, {tables}));
    for (int64_t t = 0; t < tables; ++t) {
      outputs[t] = next;
      next = {next.rows + counts[t], next.values + counts[t] * problem.tables[t].dim};
    }
  };
  run(device, RowsBackward<S>{upstream, reserve, &destination});
}

Tensors tables_backward(const RowsAttributes& attributes, const Tensors& tables, const MaybeTensor& weights,
                        const Tensor& x, const MaybeTensor& offsets, const Tensor& winners,
                        const Tensor& out_grad) {
  const Batch batch(Device(tables.at(0)), attributes, tables.size(), weights, x, offsets);
  Tensors grads;
  with_problem(batch, tables, [&](auto, auto problem) {
    batch.append_weights_grad(problem, out_grad, grads);
    if (!attributes.needs_grad[kTable]) problem.bags.batch = 0;  // So that no row is touched.
    append_row_gradients(batch.device, batch.upstream(problem, out_grad, winners, attributes.scale), grads);
  });
  grads[0] = sent_back({grads[0]}, {weights})[0];
  return grads;
}

Tensors tables_step(const StepAttributes& attributes, const Tensors& tables, const MaybeTensor& weights,
                    const Tensor& x, const MaybeTensor& offsets, const Tensor& winners,
                    const Tensor& out_grad, const Tensors& accumulators, const Tensors& steps) {
  const Batch batch(Device(tables.at(0)), attributes, tables.size(), weights, x, offsets);
  const auto optimizer =
      choose<Optimizer>("optimizer", attributes.optimizer, {"sgd", "adagrad", "rowwise_adagrad"});
  for (size_t count : {attributes.learning_rates.size(), attributes.l1.size(), attributes.l2.size(),
                       attributes.numbers.size(), accumulators.size(), steps.size()}) {
    require(count == tables.size(), "each setting and state must be given for ", tables.size(),
            " tables, got ", count);
  }
  Tensors grads;
  with_problem(batch, tables, [&](auto type, auto problem) {
    using S = decltype(type);
    using T = Wide<S>;
    std::vector<TableStep<T>> by_table;
    for (size_t t = 0; t < tables.size(); ++t) {
      batch.device.require_here(tables[t], "weight");
      const Shape shape =
          optimizer == Optimizer::kAdagrad ? tables[t].shape() : Shape{problem.tables[t].rows};
      T* accumulator = optimizer == Optimizer::kSgd
                           ? nullptr
                           : batch.device.own_data<T>(accumulators[t], "accumulators", shape);
      by_table.push_back({T(attributes.learning_rates[t]), T(attributes.l1[t]), T(attributes.l2[t]),
                          accumulator, batch.device.own_data<int64_t>(steps[t], "steps", {1}),
                          attributes.numbers[t]});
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
    run(batch.device, FusedUpdate<S>{upstream, optimizer, by_table.data()});
    for (size_t t = 0; t < tables.size(); ++t) {
      if (trained[t].data) declare_write(tables[t]);
    }
  });
  return grads;
}

// Version 0.1.0's form of the step, with one learning rate. A released op stays registered.
Tensors tables_update(const UpdateAttributes& attributes, const Tensors& tables, const MaybeTensor& weights,
                      const Tensor& x, const MaybeTensor& offsets, const Tensor& winners,
                      const Tensor& out_grad, const Tensors& accumulators) {
  const size_t count = tables.size();
  const std::vector<double> rates(count, attributes.learning_rate), zeros(count);
  Tensors steps;
  const Device device(tables.at(0));
  for (size_t t = 0; t < count; ++t) device.zero(device.output<int64_t>(steps, {1}), sizeof(int64_t));
  return tables_step({attributes, attributes.optimizer, rates, zeros, zeros, Shape(count), attributes.frozen},
                     tables, weights, x, offsets, winners, out_grad, accumulators, steps);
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

const std::string kTables = paddle::Vec("Weights");

const Registration step_op({"embedding_bag_step",
                            inputs(kTables, {"Winners", "Upstream", paddle::Vec("Accumulators"),
                                             paddle::Vec("Steps")}),
                            {"WeightsGrad"},
                            binding<kName, tables_step>()});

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
