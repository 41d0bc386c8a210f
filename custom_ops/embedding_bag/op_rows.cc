// The ops of eager row-sparse training, which never appear in a captured graph.
#include "embedding_bag/batch.h"
#include "embedding_bag/optimizers.h"

namespace paddle_ext::embedding_bag {
namespace {

struct ScaledLayout : Layout {
  double scale;  // The upstream gradient is multiplied by it.

  template <class Visit>
  void each(Visit visit) {
    Layout::each(visit);
    visit("scale", scale);
  }
};

struct RuleAttributes {
  std::string optimizer;
  double weight_decay, first_beta, second_beta;
  // Each list has an entry for each table.
  std::vector<double> learning_rates, l1, l2;
  Shape numbers, frozen;

  template <class Visit>
  void each(Visit visit) {
    visit("optimizer", optimizer);
    visit("weight_decay", weight_decay);
    visit("first_beta", first_beta);
    visit("second_beta", second_beta);
    visit("learning_rates", learning_rates);
    visit("l1", l1);
    visit("l2", l2);
    visit("numbers", numbers);
    visit("frozen", frozen);
  }
};

struct StepAttributes : ScaledLayout, RuleAttributes {
  template <class Visit>
  void each(Visit visit) {
    ScaledLayout::each(visit);
    RuleAttributes::each(visit);
  }
};

struct DescentAttributes {
  double learning_rate;

  template <class Visit>
  void each(Visit visit) {
    visit("learning_rate", learning_rate);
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
    const int64_t tables = problem.tables.size();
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

Tensors tables_backward(const ScaledLayout& attributes, const Tensors& tables, const MaybeTensor& weights,
                        const Tensor& x, const MaybeTensor& offsets, const Tensor& winners,
                        const Tensor& out_grad) {
  const Batch batch(Device(tables.at(0)), attributes, weights, x, offsets);
  Tensors grads;
  with_problem(batch, tables, [&](auto, auto problem) {
    batch.append_weights_grad(problem, out_grad, grads);
    if (!attributes.needs_grad[kTable]) problem.bags.batch = 0;  // An empty batch touches no row.
    append_row_gradients(batch.device, batch.upstream(problem, out_grad, winners, attributes.scale), grads);
  });
  grads[0] = sent_back({grads[0]}, {weights})[0];
  return grads;
}

// `states` holds each table's count of steps, and after it the states that the optimizer keeps for it.
template <class T>
std::vector<TableStep<T>> steps_of(const Device& device, const RuleAttributes& rule, const Tensors& tables,
                                   const Tensors& states) {
  const int optimizer = Optimizers::named(rule.optimizer), kept = Optimizers::kStates[optimizer];
  for (size_t count : {rule.learning_rates.size(), rule.l1.size(), rule.l2.size(), rule.numbers.size(),
                       rule.frozen.size(), states.size() / (1 + kept)}) {
    require(count == tables.size(), "each setting and state must be given for ", tables.size(),
            " tables, got ", count);
  }
  std::vector<TableStep<T>> steps;
  for (size_t t = 0; t < tables.size(); ++t) {
    device.require_here(tables[t], "weight");
    const Tensor* own = &states[t * (1 + kept)];
    const double rate = rule.learning_rates[t];
    steps.push_back({T(rate),
                     T(rule.l1[t]),
                     T(rule.l2[t]),
                     T(1 - rate * rule.weight_decay),
                     {},
                     device.own_data<int64_t>(own[0], "steps", {1}),
                     rule.numbers[t],
                     rule.frozen[t] != 0});
    const Shape shape = Optimizers::kRowWise[optimizer] ? Shape{tables[t].shape()[0]} : tables[t].shape();
    for (int s = 0; s < kept; ++s)
      steps[t].states[s] = device.own_data<T>(own[1 + s], "the optimizer's state", shape);
  }
  return steps;
}

void declare_writes(const RuleAttributes& rule, const Tensors& tables) {
  for (size_t t = 0; t < tables.size(); ++t) {
    if (!rule.frozen[t]) declare_write(tables[t]);
  }
}

Tensors tables_step(const StepAttributes& attributes, const Tensors& tables, const MaybeTensor& weights,
                    const Tensor& x, const MaybeTensor& offsets, const Tensor& winners,
                    const Tensor& out_grad, const Tensors& states) {
  const Batch batch(Device(tables.at(0)), attributes, weights, x, offsets);
  Tensors grads;
  with_problem(batch, tables, [&](auto type, const auto& problem) {
    using S = decltype(type);
    const auto steps = steps_of<Wide<S>>(batch.device, attributes, tables, states);
    const auto upstream = batch.upstream(problem, out_grad, winners, attributes.scale);
    batch.append_weights_grad(problem, out_grad, grads);  // It reads the rows, so it comes first.
    run(batch.device, FusedUpdate<S>{upstream,
                                     Optimizers::named(attributes.optimizer),
                                     steps.data(),
                                     {attributes.first_beta, attributes.second_beta}});
  });
  declare_writes(attributes, tables);
  return grads;
}

template <class S>
RowGradient<S> checked_gradient(const Table<S>& table, const Tensor& rows, const Tensor& values) {
  const int64_t count = shape_like(rows, "rows", {kAny})[0], *ids = kCpu.data<int64_t>(rows, "rows");
  for (int64_t i = 0, least = 0; i < count; least = ids[i++] + 1) {
    require(ids[i] >= least && ids[i] < table.rows, "rows must ascend within [0, ", table.rows, "), got ",
            ids[i], " at position ", i);
  }
  return {table, ids, kCpu.data<S>(values, "values", {count, table.dim}), count};
}

Tensors nothing() {
  Tensors outputs;
  *kCpu.output<bool>(outputs, {1}) = false;
  return outputs;
}

Tensors step_rows(const RuleAttributes& rule, const Tensors& tables, const Tensors& rows,
                  const Tensors& values, const Tensors& states) {
  require(rows.size() == tables.size() && values.size() == tables.size(), "each of the ", tables.size(),
          " tables must have rows and values, got ", rows.size(), " and ", values.size());
  const Tensors outputs = nothing();
  dispatch_all_floats(tables.at(0), "weight", [&](auto type) {
    using S = decltype(type);
    std::vector<RowGradient<S>> gradients;
    for (const Table<S>& table : tables_of<S>(kCpu, tables))
      gradients.push_back(checked_gradient(table, rows[gradients.size()], values[gradients.size()]));
    const auto steps = steps_of<Wide<S>>(kCpu, rule, tables, states);
    run(RowsUpdate<S>{gradients.data(),
                      int64_t(gradients.size()),
                      Optimizers::named(rule.optimizer),
                      steps.data(),
                      {rule.first_beta, rule.second_beta}});
  });
  declare_writes(rule, tables);
  return outputs;
}

Tensors descend(const DescentAttributes& attributes, const Tensor& weight, const Tensor& rows,
                const Tensor& values) {
  dispatch<float, double>(weight, "weight", [&](auto type) {
    using T = decltype(type);
    run(Descent<T>{checked_gradient(tables_of<T>(kCpu, {weight})[0], rows, values),
                   T(attributes.learning_rate)});
  });
  declare_write(weight);
  return nothing();
}

const std::string kTables = paddle::Vec("Weights");

const Registration step_op({"embedding_bag_step",
                            inputs(kTables, {"Winners", "Upstream", paddle::Vec("States")}),
                            {"WeightsGrad"},
                            binding<kName, tables_step>()});

const Registration touched_op({"embedding_bag_touched_rows",
                               inputs(kTables, {"Winners", "Upstream"}),
                               {"WeightsGrad", "Rows", "Values", "Counts"},
                               binding<kName, tables_backward>()});

const Registration step_rows_op({"embedding_bag_step_rows",
                                 {kTables, paddle::Vec("Rows"), paddle::Vec("Values"), paddle::Vec("States")},
                                 {"Nothing"},
                                 binding<kName, step_rows>()});

const Registration descend_op(
    {"embedding_bag_descend", {"Weight", "Rows", "Values"}, {"Nothing"}, binding<kName, descend>()});

}  // namespace
}  // namespace paddle_ext::embedding_bag
