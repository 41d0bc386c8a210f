// The dense kernels on seeded inputs, free of Paddle. A Machine says where the arrays live and who runs the
// kernel.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/cpu/isa.h"
#include "embedding_bag/optimizers.h"
#include "kl_div/top_k.h"
#include "row_conv/row_conv.h"

namespace paddle_ext::testing {

// The same on every platform, unlike the standard distributions.
struct Random {
  uint64_t state = 1;
  int64_t below(int64_t limit) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return state / 65536 % limit;
  }

  template <class S>
  std::vector<S> values(int64_t size, double low = -2, double high = 2) {
    std::vector<S> items(size);
    for (S& item : items) item = narrow<S>(low + (high - low) * (below(1 << 30) + 1) / (1 << 30));
    return items;
  }
};

struct Result {
  std::string name;
  std::vector<double> values;
  double epsilon;  // Of its storage type, or 0 if every processor must give the same bits.
};

constexpr bool kExact = true;

// Every array is a heap block of its exact size, so that the address sanitizer sees any stray access.
class Host {
 public:
  template <class T>
  T* put(const std::vector<T>& items) {
    const auto block = std::make_shared<std::vector<T>>(items);
    blocks_.push_back(block);
    return block->data();
  }
  template <class T>
  std::vector<T> get(const T* data, int64_t size) {
    return {data, data + size};
  }
  template <class Args>
  void launch(const Args& args) {
    run(args);
  }

 private:
  std::vector<std::shared_ptr<void>> blocks_;
};

template <class Machine>
class Cases : public Machine {
 public:
  template <class S>
  void row_conv(std::vector<int64_t> lengths, int64_t time, int64_t channels, int64_t taps, int activation,
                bool streaming) {
    using namespace row_conv;
    const int64_t count = lengths.size(), held = streaming ? taps - 1 : 0, answered = greater(0, time - held);
    std::vector<Sequence> sequences;
    for (int64_t i = 0; i < count; ++i)
      sequences.push_back(
          {{i * time, lengths[i], time}, {i * answered, greater(0, lengths[i] - held), answered}});
    const int64_t in = count * time * channels, out = count * answered * channels;
    const Problem<S> p{{count, time, held, false, this->put(lengths), false},
                       sequences.data(),
                       count,
                       channels,
                       taps,
                       Activation(activation),
                       draw<S>(in),
                       draw<S>(taps * channels, -0.5, 0.5)};
    const Forward<S> forward{p, blank<S>(out)};
    const Backward<S> backward{p, draw<S>(out), blank<S>(in), blank<S>(taps * channels)};
    this->launch(forward);
    this->launch(backward);
    record("row_conv out", forward.out, out, activation == 0);
    record("row_conv x_grad", backward.x_grad, in);
    record("row_conv weight_grad", backward.weight_grad, taps * channels);
    if (!streaming) with_past_and_bias(p, backward.out_grad);
  }

  // And as a push, with the sequences for chunks. Its inputs leave the other cases' numbers alone.
  template <class S>
  void with_past_and_bias(row_conv::Problem<S> p, const S* out_grad) {
    using namespace row_conv;
    const Random before = random;
    const int64_t size = p.count * p.frames.time * p.channels, held = p.count * (p.taps - 1) * p.channels;
    p.bias = draw<S>(p.channels);
    p.past = p.taps * 2 / 3;
    const Forward<S> forward{p, blank<S>(size)};
    const Backward<S> backward{p, out_grad, blank<S>(size), blank<S>(p.taps * p.channels),
                               blank<S>(p.channels)};
    const Streams<S> streams{p.count,          p.taps - 1,    p.frames.time,      p.channels,
                             p.frames.lengths, draw<S>(held), const_cast<S*>(p.x)};
    const Push<S> push{streams, true, p.activation, p.weight, p.bias, blank<S>(size), blank<S>(held)};
    this->launch(forward);
    this->launch(backward);
    this->launch(push);
    record("row_conv past out", forward.out, size, p.activation == Activation::kNone);
    record("row_conv past out", push.out, size, p.activation == Activation::kNone);
    record("row_conv past history", push.next_history, held, kExact);
    record("row_conv past x_grad", backward.x_grad, size);
    record("row_conv past weight_grad", backward.weight_grad, p.taps * p.channels);
    record("row_conv past bias_grad", backward.bias_grad, p.channels);
    random = before;
  }

  template <class X, class Y>
  void kl_div(int64_t rows, int64_t classes, bool reduced, bool variant) {
    using namespace kl_div;
    const int64_t size = rows * classes;
    const auto loss = [&](int64_t items) {
      return reduced ? Loss<X>{nullptr, blank<Wide<X>>(1), 3} : Loss<X>{blank<X>(items), nullptr, 1};
    };
    const auto upstream = [&](int64_t items) {
      return reduced ? Loss<const X>{nullptr, draw<Wide<X>>(1), 3}
                     : Loss<const X>{draw<X>(items), nullptr, 1};
    };
    const auto record_all = [&](const std::string& name, const auto& forward, const auto& backward,
                                int64_t items) {
      if (reduced) {
        record(name + " total", forward.loss.total, 1);
      } else {
        record(name + " losses", forward.loss.each, items);
      }
      record(name + " input_grad", backward.input_grad, size);
      record(name + " label_grad", backward.label_grad, size);
    };

    const Problem<X, Y> p{draw<X>(size, -4, 0), draw<Y>(size, -0.5, 1), size, variant};
    const Forward<X, Y> forward{p, loss(size)};
    const Backward<X, Y> backward{p, upstream(size), blank<X>(size), blank<Y>(size)};
    this->launch(forward);
    this->launch(backward);
    record_all("kl_div", forward, backward, size);

    // The variant has a mask, rows that nearly agree, and classes without probability.
    std::vector<X> input = random.values<X>(size);
    std::vector<Y> label = random.values<Y>(size);
    std::vector<char> mask(rows);
    for (int64_t i = 0; variant && i < size; ++i) {
      mask[i / classes] = i / classes % 3 != 2;
      if (i / classes % 2) label[i] = narrow<Y>(widen(input[i]) + widen(label[i]) / 8);
      if (i % classes % 7 != 3) continue;
      input[i] = narrow<X>(-kInfinity<float>);
      label[i] = narrow<Y>(-kInfinity<float>);
    }
    const LogitsProblem<X, Y> q{this->put(input),
                                this->put(label),
                                variant ? reinterpret_cast<bool*>(this->put(mask)) : nullptr,
                                rows,
                                classes,
                                1.5};
    const LogitsForward<X, Y> logits{q, loss(rows), this->put(std::vector<RowSummary<Wide<X>>>(rows))};
    const LogitsBackward<X, Y> logits_backward{q, logits.summaries, upstream(rows), blank<X>(size),
                                               blank<Y>(size)};
    this->launch(logits);
    this->launch(logits_backward);
    record_all("kl_div_with_logits", logits, logits_backward, rows);

    LogitsForward<X, Y> mixed = logits;
    LogitsBackward<X, Y> mixed_backward = logits_backward;
    mixed.problem.beta = mixed_backward.problem.beta = reduced ? 1 : 0.3;
    mixed_backward.mixtures = mixed.mixtures = this->put(std::vector<MixtureSums<Wide<X>>>(rows));
    this->launch(mixed);
    this->launch(mixed_backward);
    record_all("js_div_with_logits", mixed, mixed_backward, rows);
    top_k(q, logits.loss, logits_backward.loss_grad);
  }

  // Its inputs leave the other cases' numbers alone.
  template <class X, class Y>
  void top_k(const kl_div::LogitsProblem<X, Y>& like, kl_div::Loss<X> loss, kl_div::Loss<const X> loss_grad) {
    using namespace kl_div;
    const Random before = random;
    const int64_t rows = like.rows, classes = like.classes, k = lesser(classes, 300), size = rows * classes;
    std::vector<int64_t> ids(rows * k);
    for (int64_t i = 0; i < rows * k; ++i) ids[i] = i % 11 == 5 ? -1 : classes - 1 - i % k * (classes / k);
    const TopKProblem<X> p{
        draw<X>(size), this->put(ids), draw<Wide<X>>(rows * k, -9, -6), like.mask, rows, classes, k, 1.5};
    const TopKForward<X> forward{p, loss, this->put(std::vector<TopKSummary<Wide<X>>>(rows))};
    const TopKBackward<X> backward{p, forward.summaries, loss_grad, blank<X>(size)};
    this->launch(forward);
    this->launch(backward);
    if (loss.total) record("kl_div_with_top_k total", loss.total, 1);
    if (loss.each) record("kl_div_with_top_k losses", loss.each, rows);
    record("kl_div_with_top_k input_grad", backward.input_grad, size);
    random = before;
  }

  // Returns the upstream gradient's description.
  template <class S>
  embedding_bag::Upstream<S> embedding_bag(int64_t rows, int64_t dim, int64_t batch, int64_t longest,
                                           int mode, bool variant, bool bad_id = false) {
    using namespace embedding_bag;
    // The variant has padding, weights, scaling by frequency and one very popular row.
    std::vector<int64_t> offsets{0}, ids;
    while (int64_t(offsets.size()) <= batch) offsets.push_back(offsets.back() + random.below(longest + 1));
    while (int64_t(ids.size()) < offsets.back())
      ids.push_back(variant && random.below(3) == 0 ? 0 : random.below(rows));
    if (bad_id) ids[ids.size() / 2] = ids.back() = rows << 20;
    const Bags bags{this->put(ids), this->put(offsets), 1, batch, offsets.back()};
    const Pooling pooling{variant ? rows - 1 : kNoPadding, Mode(mode)};
    Problem<S> p{bags, {{draw<S>(rows * dim), rows, dim}}, {}};
    p.add_feature(0, pooling);
    if (variant && pooling.sums()) p.weights = draw<Wide<S>>(bags.size, 0.5, 2);
    const int64_t out = batch * dim;

    const Forward<S> forward{p, blank<S>(out),
                             pooling.picks_winners() ? this->put(std::vector<int32_t>(out)) : nullptr};
    const DenseBackward<S> backward{{p, draw<S>(out), forward.winners, variant, 0.5}, {blank<S>(rows * dim)}};
    this->launch(forward);
    this->launch(backward);
    record("embedding_bag out", forward.out, out, kExact);
    record("embedding_bag table_grad", backward.table_grads[0], rows * dim);
    if (p.weights && bags.size > 0) {
      const WeightsBackward<S> weights{p, backward.upstream.out_grad, blank<Wide<S>>(bags.size)};
      this->launch(weights);
      record("embedding_bag weights_grad", weights.weights_grad, bags.size);
    }
    return backward.upstream;
  }

  // Sizes that are not multiples of any vector or tile, beside ones that are, and empty ones.
  template <class S>
  void ragged() {
    for (int i = 0; i < 10; ++i) {
      const int64_t widths[] = {1, 20, 67, 260, 3}, width = widths[i % 5], taps[] = {1, 3, 20, 77},
                    classes[] = {1, 12, 4099, 8200, 0};
      row_conv<S>({70, i % 2 ? 70 : 33, i % 2 ? 70 : 0}, 70, width, taps[i % 4], i / 2, i % 2);
      kl_div<S, S>(7, classes[i % 5], i / 5, i % 2);
      embedding_bag<S>(41, width, 37, i == 3 ? 0 : i == 5 ? 2500 : 9, i / 2, i % 2);
    }
    row_conv<S>({}, 5, 4, 3, 1, false);
    embedding_bag<S>(3, 4, 0, 1, 0, true);
    if constexpr (sizeof(S) == 2) kl_div<float, S>(5, 1028, true, true);
  }

  // Each of the GPU's tilings, over several pieces, and rows that are cut into segments.
  template <class S>
  void tilings() {
    const int64_t shapes[][2] = {{16, 4}, {16, 24}, {6, 3}, {5, 24}, {4, 25}, {3, 48}, {4, 49}};
    for (int i = 0; i < 14; ++i) {
      const auto [channels, taps] = shapes[i / 2];
      row_conv<S>({150, i % 4 == 3 ? 150 : 97}, 150, channels, taps, i % 2 * (1 + i / 2 % 4), i % 4 == 3);
    }
    kl_div<S, S>(2, 70000, true, true);
    kl_div<S, S>(9, 1000, false, true);
  }

  void all_ragged() {
    ragged<float>();
    ragged<double>();
    ragged<Float16>();
    ragged<BFloat16>();
  }

  template <class S>
  S* draw(int64_t size, double low = -2, double high = 2) {
    return this->put(random.values<S>(size, low, high));
  }

  // Filled with a value that shows if a kernel leaves it.
  template <class S>
  S* blank(int64_t size) {
    return this->put(std::vector<S>(size, narrow<S>(12345)));
  }

  template <class S>
  void record(const std::string& name, const S* data, int64_t size, bool exact = false) {
    results.push_back({name,
                       {},
                       std::is_same_v<S, BFloat16> ? 0x1p-7
                       : sizeof(S) == 2            ? 0x1p-10
                                                   : std::numeric_limits<Wide<S>>::epsilon()});
    for (S value : this->get(data, size)) results.back().values.push_back(widen(value));
    if (exact) results.back().epsilon = 0;
  }

  void record_numbers(const std::string& name, const std::vector<int64_t>& numbers) {
    results.push_back({name, {numbers.begin(), numbers.end()}, 0});
  }

  Random random;
  std::vector<Result> results;
};

}  // namespace paddle_ext::testing
