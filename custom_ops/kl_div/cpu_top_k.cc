// Each pass reads the logits once. The few listed classes are then taken one by one, in double.
#include <algorithm>

#include "core/cpu/math.h"
#include "kl_div/top_k.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace kl_div;

// Sums run this far in the wide type, and are then merged in double. A segment stays in the first cache.
constexpr int64_t kSegment = 2048;

// One row's listed classes at a time.
template <class X>
struct Listed {
  explicit Listed(int64_t k) : ids(k), inputs(k), log_probs(k) {}

  void gather(const TopKProblem<X>& p, int64_t row) {
    count = 0;
    for (int64_t slot = row * p.k; slot < (row + 1) * p.k; ++slot) {
      if (!p.uses(slot)) continue;
      if (!p.reads(slot)) fail_top_k(kBadId, p.ids[slot], p.classes);
      ids[count] = p.ids[slot];
      log_probs[count++] = p.log_probs[slot];
    }
  }

  // It follows the pass over the row, which leaves them in the cache.
  void read(const X* row) {
    for (int64_t i = 0; i < count; ++i) inputs[i] = widen(row[ids[i]]);
  }

  ListedSums<double> sums(double max, double scale) const {
    Lanes<double> mass, entropy, weight, gap;
    for_lanes<double>(count, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
      const auto terms =
          ListedSums<Vec<double>>::of<Math>(pad(load(&inputs[at], n), n, -kInfinity<double>),
                                            pad(load(&log_probs[at], n), n, -kInfinity<double>), max, scale);
      mass.part[part] += terms.mass;
      entropy.part[part] += terms.entropy;
      weight.part[part] += terms.weight;
      gap.part[part] += terms.gap;
    });
    return {mass.sum(), entropy.sum(), weight.sum(), gap.sum()};
  }

  int64_t count = 0;
  const Buffer<int64_t> ids;
  const Buffer<double> inputs, log_probs;
};

// `next` is prefetched meanwhile.
template <class S, class X>
Rest<double> scan_segment(const S* logits, int64_t size, Wide<X> scale, const X* next) {
  using T = Wide<X>;
  Lanes<T> maxima(kLowest<T>), sum;
  for_lanes<T>(size, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
    maxima.part[part] = max(pad(load(logits + at, n), n, kLowest<T>), maxima.part[part]);
  });
  const T largest = maxima.largest();
  for_lanes<T>(size, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
    prefetch(next, at);
    sum.part[part] += Math::exp(pad(load(logits + at, n) - largest, n, -kInfinity<T>) * scale);
  });
  return {largest, sum.sum()};
}

// The listed ids ascend. A segment that has any is scanned in a copy, where they are -inf.
template <class X>
Rest<double> scan_rest(const X* row, int64_t classes, const int64_t* listed, const int64_t* end,
                       double scale) {
  using T = Wide<X>;
  Rest<double> rest{kLowest<T>, 0};
  alignas(kCacheLine) T copy[kSegment];
  for (int64_t first = 0; first < classes; first += kSegment) {
    const int64_t size = lesser(kSegment, classes - first);
    const X* logits = row + first;
    Rest<double> part;
    if (listed < end && *listed < first + size) {
      for_vectors<T>(size,
                     [&](int64_t at, auto n) PADDLE_EXT_LAMBDA { store(copy + at, load(logits + at, n)); });
      for (; listed < end && *listed < first + size; ++listed) copy[*listed - first] = -kInfinity<T>;
      part = scan_segment(copy, size, scale, logits + size);
    } else {
      part = scan_segment(logits, size, scale, logits + size);
    }
    const double largest = max(part.max, rest.max);
    double old_factor = (rest.max - largest) * scale, new_factor = (part.max - largest) * scale;
    Math::exp_both(old_factor, new_factor);
    rest = {largest, rest.sum * old_factor + part.sum * new_factor};
  }
  return rest;
}

// Calls body(row, listed), for a row that is kept with its classes gathered.
template <class X, class Body>
void for_rows(const TopKProblem<X>& p, const Body& body) {
  parallel_blocks(p.rows, rows_per_task(p.classes + 16 * p.k + 256), [&](int64_t begin, int64_t end) {
    Listed<X> listed(p.k);
    for (int64_t row = begin; row < end; ++row) {
      if (p.keeps(row)) listed.gather(p, row);
      body(row, listed);
    }
  });
}

}  // namespace

template <class X>
void kernel(Target, const kl_div::TopKForward<X>& args) {
  const TopKProblem<X>& p = args.problem;
  const double scale = 1 / p.temperature;
  const auto losses = Buffer<double>::zeros(p.rows);
  for_rows(p, [&](int64_t row, Listed<X>& listed) {
    args.summaries[row] = {};
    if (!p.keeps(row)) return;
    const X* input = p.input + row * p.classes;
    const auto sorted = Buffer<int64_t>::copy_of(listed.ids.data(), listed.count);
    int64_t *const first = sorted.data(), *const end = first + listed.count;
    std::sort(first, end);
    if (const int64_t* repeat = std::adjacent_find(first, end); repeat != end)
      fail_top_k(kRepeatedId, *repeat, p.classes);
    const Rest<double> rest = scan_rest(input, p.classes, first, end, scale);
    listed.read(input);
    double largest = rest.max;
    for (int64_t i = 0; i < listed.count; ++i) largest = max(listed.inputs[i], largest);
    const ListedSums<double> sums = listed.sums(largest, scale);
    if (sums.exceeds_one()) fail_top_k(kExcessMass, bit_cast<int64_t>(sums.mass), p.classes);
    losses[row] = finish_row<Math>(sums, rest, largest, scale, args.summaries[row]);
  });
  double total = 0;
  for (int64_t row = 0; row < p.rows; ++row) {
    if (args.loss.each) args.loss.each[row] = narrow<X>(losses[row]);
    total += losses[row];
  }
  if (args.loss.total) *args.loss.total = total / args.loss.divisor;
}

template <class X>
void kernel(Target, const kl_div::TopKBackward<X>& args) {
  using T = Wide<X>;
  const TopKProblem<X>& p = args.problem;
  if (p.classes == 0) return;
  const T scale = 1 / p.temperature, shared = args.loss_grad.shared_gradient();
  for_rows(p, [&](int64_t index, Listed<X>& listed) {
    const X* input = p.input + index * p.classes;
    X* grad = args.input_grad + index * p.classes;
    if (!p.keeps(index)) return void(memset(grad, 0, p.classes * sizeof(X)));
    const TopKSummary<T> row = args.summaries[index];
    const T upstream = (args.loss_grad.each ? widen(args.loss_grad.each[index]) : shared) * scale;
    {
      const Writer writer(p.classes < kSegment ? 0 : p.rows * p.classes * sizeof(X));
      for_vectors<T>(p.classes, [&, scale](int64_t at, auto n) PADDLE_EXT_LAMBDA {
        prefetch(input, at + kSegment / 2);
        const Vec<T> weight = Math::exp((load(input + at, n) - row.rest_max) * scale);
        writer(grad + at, weight * (row.rest_slope * upstream), n);
      });
    }
    listed.read(input);
    for_vectors<double>(listed.count, [&](int64_t at, auto n) PADDLE_EXT_LAMBDA {
      const Vec<double> slopes = row.template listed_slope<Math>(
          load(&listed.inputs[at], n), load(&listed.log_probs[at], n), 1 / p.temperature);
      for (int lane = 0; lane < lesser(kLanes<double>, listed.count - at); ++lane)
        grad[listed.ids[at + lane]] = narrow<X>(slopes[lane] * upstream);
    });
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(kl_div::TopKForward);
PADDLE_EXT_EXPORT_ALL_FLOATS(kl_div::TopKBackward);
