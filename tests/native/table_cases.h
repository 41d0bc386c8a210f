// The kernels that take several tables, write to one, or read a quantised one.
#pragma once

#include "cases.h"

namespace paddle_ext::testing {

template <class Machine>
class TableCases : public Cases<Machine> {
 public:
  // `variant` picks the mode and the optimizer. Odd ones have padding, weights and a very popular row. From 6
  // on, each table has two features, whose modes differ.
  template <class S>
  void collection(const std::vector<int64_t>& dims, int64_t batch, int64_t longest, int variant) {
    using namespace embedding_bag;
    using T = Wide<S>;
    const int64_t count = dims.size(), features = variant < 6 ? count : 2 * count;
    const int optimizer = variant % 4;
    Problem<S> p{};
    std::vector<TableStep<T>> steps;
    for (int64_t t = 0; t < count; ++t) {
      const int64_t rows = 30 + 400 * t, dim = dims[t];
      p.tables.push_back({this->template draw<S>(rows * dim), rows, dim});
      steps.push_back({T(0.01),
                       T(t % 2 * 0.25),
                       T(t / 2 * 0.5),
                       T(1 - t * 0.01),
                       {},
                       this->put(std::vector<int64_t>{7}),
                       t,
                       false});
      for (int s = 0; s < Optimizers::kStates[optimizer]; ++s)
        steps[t].states[s] = this->template draw<T>(rows * (Optimizers::kRowWise[optimizer] ? 1 : dim), 1, 2);
    }
    std::vector<int64_t> offsets{0}, ids;
    for (int64_t f = 0; f < features; ++f) {
      const int mode = variant < 6 ? variant % 5 : (variant + f) % (variant % 2 ? 3 : 5);
      p.add_feature(f % count, {variant % 2 ? 2 : kNoPadding, Mode(mode)});
      for (int64_t bag = 0; bag < batch; ++bag)
        offsets.push_back(offsets.back() + this->random.below(longest + 1));
      while (int64_t(ids.size()) < offsets.back())
        ids.push_back(variant % 2 && this->random.below(2) ? 1 : this->random.below(p.features[f].rows));
    }
    p.bags = {this->put(ids), this->put(offsets), features, batch, offsets.back()};
    const bool has_winners = p.any(&Pooling::picks_winners);
    if (variant % 2 && !has_winners) p.weights = this->template draw<T>(p.bags.size, 0.5, 2);
    const int64_t size = batch * p.width;
    const Forward<S> forward{p, this->template blank<S>(size),
                             has_winners ? this->put(std::vector<int32_t>(size)) : nullptr};
    this->launch(forward);
    this->record("collection out", forward.out, size, kExact);

    const Upstream<S> upstream{p, this->template draw<S>(size), forward.winners, false, 0.5};
    row_gradients(upstream);
    this->launch(FusedUpdate<S>{upstream, optimizer, steps.data(), {0.9, 0.99}});
    const std::vector<Table<S>>& tables = p.tables;
    for (int64_t t = 0; t < count; ++t) {
      // A sum in another order may round a half type the other way.
      this->record("collection updated", tables[t].data, tables[t].rows * dims[t]);
      for (const T* state : steps[t].states)
        this->record("collection state", state, state ? tables[t].rows : 0);
      this->record_numbers("collection steps", this->get(steps[t].steps, 1));
    }
    Problem<S> first{{p.bags.ids, p.bags.offsets, 1, batch, offsets[batch]},
                     {tables[0]},
                     {p.features[0]},
                     p.weights,
                     dims[0]};
    this->launch(Renorm<S>{first, 1.5, variant % 4 == 3 ? kInfinity<double> : 1 + variant % 4 * 0.75});
    this->record("rescaled", tables[0].data, tables[0].rows * dims[0]);
    quantized<8>(first, dims[0]);
    quantized<4>(first, dims[0]);
  }

  template <class S>
  void collections() {
    for (int variant = 0; variant < 8; ++variant) {
      collection<S>(variant % 2 ? std::vector<int64_t>{16, 8, 40} : std::vector<int64_t>{3, 20, 1}, 23, 12,
                    variant);
    }
    collection<S>({8}, 2, 5000, 1);
    collection<S>({8, 8}, 2, 3000, 3);
    collection<S>({8, 4}, 2, 2500, 6);
    collection<S>({8, 8}, 3, 0, 0);
  }

  void all_collections() {
    collections<float>();
    collections<double>();
    collections<Float16>();
    collections<BFloat16>();
  }

 private:
  template <class S>
  void row_gradients(const embedding_bag::Upstream<S>& upstream) {
    using namespace embedding_bag;
    const Problem<S>& p = upstream.problem;
    struct Reserved {
      std::vector<RowsOutput<S>> outputs;
      std::vector<int64_t> counts;
    } reserved;
    std::vector<std::vector<int64_t>> rows(p.tables.size());
    for (size_t t = 0; t < rows.size(); ++t) {
      rows[t].resize(p.tables[t].rows);
      reserved.outputs.push_back(
          {rows[t].data(), this->template blank<S>(p.tables[t].rows * p.tables[t].dim)});
    }
    const auto reserve = [](void* erased, const int64_t* counts, RowsOutput<S>* outputs) {
      Reserved& own = *static_cast<Reserved*>(erased);
      own.counts.assign(counts, counts + own.outputs.size());
      std::copy(own.outputs.begin(), own.outputs.end(), outputs);
    };
    this->launch(RowsBackward<S>{upstream, reserve, &reserved});
    this->record_numbers("row counts", reserved.counts);
    for (size_t t = 0; t < rows.size(); ++t) {
      this->record_numbers("rows", rows[t]);
      this->record("row gradients", reserved.outputs[t].values, reserved.counts[t] * p.tables[t].dim);
    }
  }

  template <int kBits, class S>
  void quantized(const embedding_bag::Problem<S>& like, int64_t dim) {
    using namespace embedding_bag;
    const Bags& bags = like.bags;
    const int64_t rows = like.tables[0].rows;
    std::vector<Codes<kBits>> bytes(rows * quantized_row_bytes(dim, kBits));
    for (auto& code : bytes) code.byte = 48 + this->random.below(16);  // Any four make a modest float.
    Problem<Codes<kBits>> p{bags, {{this->put(bytes), rows, dim}}, {}};
    p.add_feature(0, like.features[0]);
    if (like.weights) p.weights = this->template draw<float>(bags.size, 0.5, 2);
    const Forward<Codes<kBits>> forward{p, this->template blank<float>(bags.batch * dim), nullptr};
    this->launch(forward);
    this->record("quantized out", forward.out, bags.batch * dim, kExact);
    if (!p.weights) return;
    const WeightsBackward<Codes<kBits>> backward{p, this->template draw<float>(bags.batch * dim),
                                                 this->template blank<float>(bags.size)};
    this->launch(backward);
    this->record("quantized weights_grad", backward.weights_grad, bags.size);
  }
};

}  // namespace paddle_ext::testing
