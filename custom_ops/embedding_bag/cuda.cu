// The lookup. A thread owns 16 bytes of one bag's columns. It loads several ids and then their rows, with no
// branch between the loads.
#include "embedding_bag/cuda.cuh"

namespace paddle_ext::embedding_bag {
namespace {

using cuda::kFewThreads;

// A small call cannot fill the GPU with threads, so each keeps more loads in flight.
constexpr int64_t kSmallCall = 1 << 17;

template <class T, int kCount>
struct Sum {
  __device__ void add(const Packet<T, kCount>& row, T weight, int64_t, Mode) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c) values.at[c] = std::fma(weight, row.at[c], values.at[c]);
  }

  __device__ void append(const Sum& run, Mode) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c) values.at[c] += run.values.at[c];
    mass += run.mass;
  }

  Packet<T, kCount> values{};
  double mass = 0;
};

// The first of tied values wins, and so does the first NaN.
template <class T, int kCount>
struct Best {
  __device__ Best() {
    for (int32_t& position : winners.at) position = -1;
  }

  __device__ void challenge(int c, T value, int32_t position, Mode mode) {
    const bool loses =
        std::isnan(values.at[c]) || (mode == Mode::kMax ? value <= values.at[c] : value >= values.at[c]);
    if (winners.at[c] >= 0 && loses) return;
    values.at[c] = value;
    winners.at[c] = position;
  }

  __device__ void add(const Packet<T, kCount>& row, T, int64_t position, Mode mode) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c) challenge(c, row.at[c], position, mode);
  }

  __device__ void append(const Best& run, Mode mode) {
    PADDLE_EXT_DEVICE_UNROLL
    for (int c = 0; c < kCount; ++c) {
      if (run.winners.at[c] >= 0) challenge(c, run.values.at[c], run.winners.at[c], mode);
    }
  }

  Packet<T, kCount> values{};
  Packet<int32_t, kCount> winners;
};

template <class Reduction>
constexpr bool kSums = false;
template <class T, int kCount>
constexpr bool kSums<Sum<T, kCount>> = true;

// Also returns how many ids it read.
template <class Reduction, int kCount, int kInFlight, bool kWeighted, class S>
__device__ Reduction read_run(const View<S>& view, const Feature<S>& feature, Range run, int64_t column,
                              uint32_t& read) {
  Reduction reduction;
  const uint32_t end = run.end, rows = feature.rows,
                 padding = within(feature.padding, rows) ? feature.padding : rows;
  for (uint32_t first = run.begin; first < end; first += kInFlight) {
    uint32_t ids[kInFlight];  // `rows` stands for one that is not to be read.
    Wide<S> weights[kInFlight];
    Fetched<S, kCount> fetched[kInFlight] = {};
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      const uint32_t position = first + j < end ? first + j : first;
      const int64_t id = view.bags.ids[position];
      ids[j] = (first + j < end) & within(id, rows) & (uint32_t(id) != padding) ? id : rows;
      weights[j] = kWeighted && view.weights ? view.weights[position] : 1;
    }
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      if (ids[j] != rows) fetched[j] = Fetched<S, kCount>::from(feature, ids[j], column);
    }
    PADDLE_EXT_DEVICE_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      if (ids[j] != rows) reduction.add(fetched[j].values(), weights[j], first + j, feature.mode);
      read += ids[j] != rows;
    }
  }
  return reduction;
}

// Gives a run its mass, and reports its first bad id.
template <bool kWeighted, class Reduction, class S>
__device__ void finish_run(Reduction& reduction, const View<S>& view, const Feature<S>& feature, Range run,
                           int64_t column, uint32_t read, cuda::Reporter reporter) {
  const Bags& bags = view.bags;
  if constexpr (kSums<Reduction>) {
    reduction.mass = kWeighted && feature.divides() && view.weights
                         ? mass_of(feature, bags.ids, view.weights, run.begin, run.end)
                         : read;
  }
  // What was not read is padding, or bad.
  for (int64_t i = run.begin; column == 0 && read < run.end - run.begin && i < run.end; ++i) {
    if (within(bags.ids[i], feature.rows) || feature.pads(bags.ids[i])) continue;
    cuda::report(reporter, kBadId, i, bags.ids[i], feature.rows, bags.features > 1 ? feature.table : -1);
    break;
  }
}

// Checks the offsets, and reduces the later runs of long bags into `runs`, which is [windows, packets].
template <class Reduction, int kCount, class S>
PADDLE_EXT_KERNEL_OF(kFewThreads, 1)
prepare(View<S> view, Reduction* runs, cuda::Reporter reporter) {
  const int64_t item = cuda::item<kFewThreads>(), packets = view.widest / kCount;
  if (view.bags.offsets && item <= view.bags.count()) view.check_offset(item, reporter);
  if (item >= view.windows() * packets) return;
  int64_t bag;
  const Range run = view.later_run(item / packets, bag);
  const int64_t column = item % packets * kCount;
  const Feature<S> feature = view.features[view.feature_of(bag)];
  const bool takes = column < feature.dim && feature.sums() == kSums<Reduction>;
  const Range own = takes ? run : Range{};
  uint32_t read = 0;
  Reduction reduction = read_run<Reduction, kCount, 8, kSums<Reduction>>(view, feature, own, column, read);
  finish_run<kSums<Reduction>>(reduction, view, feature, own, column, read, reporter);
  runs[item] = reduction;
}

// What one thread of `look_up` works on.
template <class S>
struct Share {
  Feature<S> feature;
  int64_t sample, packet;
  Range whole, first_run;
};

template <int kCount, class S>
__device__ Share<S> share_of(const View<S>& view, int64_t index) {
  const Feature<S> feature = view.features[index];
  const int64_t batch = view.bags.batch,
                own = int64_t{cuda::afresh(blockIdx.x)} * kFewThreads + threadIdx.x -
                      feature.column / kCount * batch,
                sample = cuda::quotient(own, feature.dim / kCount);
  const Range whole = view.range(index * batch + sample);
  return {feature,
          sample,
          own - sample * (feature.dim / kCount),
          whole,
          {whole.begin, lesser(whole.end, whole.begin + kRun)}};
}

// Plain sums are the common case, and get the fewest registers so that the most loads are in flight. Other
// architectures would spill.
template <class S>
constexpr int blocks_of_look_up(bool is_plain, int count, int in_flight) {
  if (!is_plain || cuda::kArchitecture != 90) return count * in_flight <= 16 && sizeof(S) == 4 ? 8 : 4;
  return sizeof(S) == 4 || in_flight == 4 ? 10 : 8;
}

// Items go feature after feature, so that a warp's bags are of like lengths. It skips the features of the
// other kind of reduction.
template <class Reduction, int kCount, int kInFlight, bool kWeighted, class S>
PADDLE_EXT_KERNEL_OF(kFewThreads, blocks_of_look_up<S>(kSums<Reduction> && !kWeighted, kCount, kInFlight))
look_up(View<S> view, const Reduction* runs, Value<S>* out, int32_t* winners, cuda::Reporter reporter) {
  const int64_t item = cuda::item<kFewThreads>(), batch = view.bags.batch;
  if (item >= batch * (view.width / kCount)) return;
  const uint32_t index = cuda::last_where(
      view.bags.features, [&](int64_t f) { return view.features[f].column / kCount * batch <= item; });
  if (view.features[index].sums() != kSums<Reduction>) return;
  uint32_t read = 0;
  const Share<S> before = share_of<kCount>(view, index);
  Reduction first = read_run<Reduction, kCount, kInFlight, kWeighted>(view, before.feature, before.first_run,
                                                                      before.packet * kCount, read);

  const auto [feature, sample, packet, whole, first_run] = share_of<kCount>(view, cuda::afresh(index));
  finish_run<kWeighted>(first, view, feature, first_run, packet * kCount, read, reporter);
  Reduction total;
  total.append(first, feature.mode);
  for (int64_t begin = first_run.end; begin < whole.end; begin += kRun)
    total.append(runs[begin / kRun * (view.widest / kCount) + packet], feature.mode);

  const int64_t at = sample * view.width + feature.column + packet * kCount;
  if constexpr (kSums<Reduction>) {
    const Wide<S> by = divisor_of(feature.mode, total.mass);
    for (int c = 0; by != 1 && c < kCount; ++c) total.values.at[c] = by == 0 ? 0 : total.values.at[c] / by;
  } else if (winners) {
    *reinterpret_cast<Packet<int32_t, kCount>*>(winners + at) = total.winners;
  }
  cuda::store(out + at, total.values);
}

void raise_fault(const cuda::Fault& fault) {
  fail_at(Flaw(fault.kind), fault.position, fault.values[0], fault.values[1], fault.values[2]);
}

template <class Reduction, int kCount, class S>
void reduce(const Forward<S>& args, const View<S>& view, cuda::Reporter reporter,
            const cuda::Stream& stream) {
  const int64_t later_runs = view.windows() * (view.widest / kCount),
                items = view.bags.batch * (view.width / kCount);
  const cuda::Array<Reduction> runs(later_runs, stream);
  cuda::launch_items<kFewThreads>(prepare<Reduction, kCount, S>,
                                  greater(later_runs, view.bags.offsets ? view.bags.count() + 1 : 0), stream,
                                  view, runs.data, reporter);
  constexpr int kMostInFlight = kSums<Reduction> && kCount > 1 ? 8 : 4;
  // Only the types and widths that most tables have get a kernel of their own for plain sums.
  constexpr bool kMayWeigh = kSums<Reduction>,
                 kHasPlain = kCount > 1 && std::is_same_v<S, Value<S>> && sizeof(S) <= 4;
  const auto launch = [&](auto weighted) {
    constexpr bool kWeighted = decltype(weighted)::value;
    cuda::launch_items<kFewThreads>(items < kSmallCall
                                        ? look_up<Reduction, kCount, kMostInFlight, kWeighted, S>
                                        : look_up<Reduction, kCount, 4, kWeighted, S>,
                                    items, stream, view, runs.data, args.out, args.winners, reporter);
  };
  if (view.weights) return launch(std::bool_constant<kMayWeigh>{});
  launch(std::bool_constant < kMayWeigh && !kHasPlain > {});
}

}  // namespace

template <class S>
void launch_kernels(const Forward<S>& args, const cuda::Stream& stream) {
  const cuda::Checked checked(args.trusted ? nullptr : raise_fault, stream);
  const Prepared<S> prepared(args.problem, stream);
  const auto body = [&](auto n) {
    constexpr int kCount = decltype(n)::value;
    if (args.problem.any(&Pooling::picks_winners))
      reduce<Best<Wide<S>, kCount>, kCount>(args, prepared.view, checked.reporter, stream);
    if (args.problem.any(&Pooling::sums))
      reduce<Sum<Wide<S>, kCount>, kCount>(args, prepared.view, checked.reporter, stream);
  };
  prepared.with_packets(body, args.out, args.winners);
  checked.finish();
}

}  // namespace paddle_ext::embedding_bag

PADDLE_EXT_EXPORT_CUDA_ALL_FLOATS(embedding_bag::Forward);
PADDLE_EXT_EXPORT_CUDA(embedding_bag::Forward<paddle_ext::embedding_bag::Codes<8>>);
PADDLE_EXT_EXPORT_CUDA(embedding_bag::Forward<paddle_ext::embedding_bag::Codes<4>>);
