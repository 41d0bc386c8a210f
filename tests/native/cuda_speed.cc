// Times the CUDA kernels beside a device copy. Each line is a name, a tab, microseconds, a tab, and the share
// of the copy's rate, counting only the bytes that must move. Usage: cuda_speed CLOUD SHRINK, where CLOUD is
// from clouds.py and SHRINK divides the sizes, for the emulator.
#include <cmath>

#include "core/cuda/faults.h"
#include "sparse_speed.h"

namespace paddle_ext::testing {
namespace {

template <class S>
void row_conv(int64_t batch, int64_t frames, int64_t channels, int64_t taps) {
  using namespace row_conv;
  Arrays a;
  const std::string name = name_of("row_conv", kType<S>, batch, frames, channels, taps);
  const int64_t size = scaled(batch) * frames * scaled(channels);
  const Problem<S> p{{scaled(batch), frames, 0, false, nullptr, true},
                     nullptr,
                     0,
                     scaled(channels),
                     taps,
                     Activation::kNone,
                     a.draw<S>(size),
                     a.draw<S>(taps * channels)};
  time(name + "forward", 2 * size * sizeof(S), Forward<S>{p, a.blank<S>(size)});
  time(name + "backward", 3 * size * sizeof(S),
       Backward<S>{p, a.draw<S>(size), a.blank<S>(size), a.blank<S>(taps * channels)});
}

template <class S>
void losses(int64_t full_rows, int64_t classes, bool also_plain) {
  using namespace kl_div;
  Arrays a;
  const int64_t rows = scaled(full_rows), size = rows * classes;
  const S *input = a.draw<S>(size, -4, 0), *label = a.draw<S>(size, -4, 0);
  S* grad = a.blank<S>(size);
  const Loss<S> loss{nullptr, a.blank<float>(1), 1};
  const Loss<const S> upstream{nullptr, a.draw<float>(1), 1};
  const Problem<S, S> p{input, label, size, true};
  if (also_plain) {
    time(name_of("kl_div", kType<S>, full_rows, classes) + "both", 4 * size * sizeof(S),
         Forward<S, S>{p, loss}, Backward<S, S>{p, upstream, grad, nullptr});
  }
  const LogitsProblem<S, S> q{input, label, nullptr, rows, classes, 2};
  RowSummary<float>* summaries = a.blank<RowSummary<float>>(rows);
  time(name_of("kl_div_with_logits", kType<S>, full_rows, classes) + "both", 5 * size * sizeof(S),
       LogitsForward<S, S>{q, loss, summaries}, LogitsBackward<S, S>{q, summaries, upstream, grad, nullptr});
  constexpr int64_t kListed = 64;
  std::vector<int64_t> ids(rows * kListed);
  for (int64_t i = 0; i < rows * kListed; ++i) ids[i] = i % kListed * (classes / kListed);
  const TopKProblem<S> top{input,   a.put(ids), a.draw<float>(ids.size(), -9, -5), nullptr, rows, classes,
                           kListed, 2};
  TopKSummary<float>* saved = a.blank<TopKSummary<float>>(rows);
  time(name_of("kl_div_with_top_k", kType<S>, full_rows, classes) + "both", 3 * size * sizeof(S),
       TopKForward<S>{top, loss, saved}, TopKBackward<S>{top, saved, upstream, grad});
}

// `ids` is "uniform", "zipf" or "one". It times the kernels that `wanted` names.
template <class S>
void bags(int64_t tables, int64_t full_rows, int64_t dim, int64_t full_batch, int64_t full_length,
          const std::string& ids, const std::vector<std::string>& wanted) {
  using namespace embedding_bag;
  Arrays a;
  const int64_t rows = scaled(full_rows), batch = scaled(full_batch),
                length = full_batch > 1 ? full_length : scaled(full_length);
  const int64_t size = tables * batch * length, width = tables * dim;
  std::vector<int64_t> drawn(size), offsets;
  for (int64_t& id : drawn) {
    const double share = a.random.below(1 << 30) / double(1 << 30);
    id = ids == "uniform" ? rows * share : ids == "zipf" ? std::pow(rows, share) - 1 : 0;
  }
  for (int64_t bag = 0; bag <= tables * batch; ++bag) offsets.push_back(bag * length);
  Problem<S> p{{a.put(drawn), a.put(offsets), tables, batch, size}, {}, {}};
  std::vector<TableStep<float>> steps;
  for (int64_t t = 0; t < tables; ++t) {
    p.tables.push_back({a.draw<S>(rows * dim), rows, dim});
    p.add_feature(t, {kNoPadding, Mode::kSum});
    steps.push_back(
        {1e-6, 0, 0, 1, {a.draw<float>(rows * dim, 1, 2)}, a.put(std::vector<int64_t>{0}), t, false});
  }
  const Upstream<S> upstream{p, a.draw<S>(batch * width), nullptr, false, 1};
  const double row_bytes = dim * sizeof(S), listed = size * 8 + batch * width * sizeof(S),
               read = listed + size * row_bytes;
  for (const std::string& kernel : wanted) {
    const std::string name =
        name_of("embedding_bag", kType<S>, tables, full_rows, dim, full_batch, full_length, ids) + kernel;
    if (kernel == "lookup") time(name, read, Forward<S>{p, a.blank<S>(batch * width), nullptr});
    if (kernel == "dense")
      time(name, listed + rows * row_bytes, DenseBackward<S>{upstream, {a.blank<S>(rows * dim)}});
    if (kernel == "sgd" || kernel == "adagrad" || kernel == "rowwise_adagrad")
      time(name, listed, FusedUpdate<S>{upstream, Optimizers::named(kernel), steps.data()});
    if (kernel == "max_norm")
      time(name, read, Renorm<S>{p, 1e3, 2}, Forward<S>{p, a.blank<S>(batch * width), nullptr});
    if (kernel == "weights") {
      time(name, read,
           WeightsBackward<S>{{p.bags, p.tables, p.features, a.draw<float>(size), width},
                              upstream.out_grad,
                              a.blank<float>(size)});
    }
    if (kernel == "rows") {
      std::vector<int64_t> touched(size);
      RowsOutput<S> output{touched.data(), a.blank<S>(size * dim)};
      const auto reserve = [](void* given, const int64_t*, RowsOutput<S>* to) {
        *to = *static_cast<RowsOutput<S>*>(given);
      };
      time(name, listed, RowsBackward<S>{upstream, reserve, &output});
    }
    if (kernel == "8-bit") {
      const int64_t bytes = quantized_row_bytes(dim, 8);
      Problem<Codes<8>> codes{p.bags, {{a.put(std::vector<Codes<8>>(rows * bytes, {60})), rows, dim}}, {}};
      codes.add_feature(0, p.features[0]);
      time(name, listed + size * bytes, Forward<Codes<8>>{codes, a.blank<float>(batch * dim), nullptr});
    }
  }
}

void time_all() {
  constexpr int64_t kMillion = 1000000;
  {
    Arrays a;
    const int64_t bytes = scaled(1 << 30);
    char *from = a.blank<char>(bytes), *to = a.blank<char>(bytes);
    const double seconds = seconds_each([&] { cuda::copy(to, from, bytes, stream); });
    copy_rate = 2 * bytes / seconds;
    std::printf("copy of 1 GiB\t%.0f\t100%%\n", seconds * 1e6);
  }
  cuda::defer_errors(true);
  row_conv<float>(64, 1000, 1024, 20);
  row_conv<BFloat16>(64, 1000, 1024, 20);
  row_conv<float>(64, 1000, 800, 3);
  row_conv<float>(256, 1000, 161, 41);
  losses<float>(4096, 32000, true);
  losses<BFloat16>(4096, 32000, true);
  losses<BFloat16>(1024, 151936, false);
  losses<BFloat16>(65536, 1000, false);
  bags<float>(1, 4 * kMillion, 128, 65536, 32, "uniform",
              {"lookup", "dense", "sgd", "weights", "rows", "adagrad", "max_norm", "8-bit"});
  bags<BFloat16>(1, 4 * kMillion, 128, 65536, 32, "uniform", {"lookup"});
  bags<float>(1, 4 * kMillion, 64, 4096, 32, "uniform", {"lookup"});
  bags<float>(1, 4 * kMillion, 16, 262144, 4, "uniform", {"lookup"});
  bags<float>(1, kMillion, 64, 65536, 32, "zipf", {"dense", "sgd"});
  bags<float>(1, kMillion, 64, 65536, 32, "one", {"dense"});
  bags<float>(1, kMillion, 64, 1, 2097152, "uniform", {"lookup", "weights"});
  bags<float>(26, 200000, 64, 4096, 8, "zipf", {"lookup", "rowwise_adagrad"});
  cuda::defer_errors(false);
}

}  // namespace
}  // namespace paddle_ext::testing

int main(int count, char** arguments) {
  if (count != 3) return 1;
  paddle_ext::testing::shrink = std::stoi(arguments[2]);
  paddle_ext::testing::time_all();
  paddle_ext::testing::time_sparse(arguments[1]);
}
