// The CPU kernels that walk the bags: the lookup, and the gradient of the per-sample weights.
// Both wait on memory, so they prefetch rows well ahead and keep their sums in registers.
#include <algorithm>

#include "core/cpu/kernel.h"
#include "embedding_bag/by_row.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace embedding_bag;

constexpr int kSumVectors = 8, kWinnerVectors = 4;

// Reads a table's rows as wide vectors.
template <class S>
struct RowReader {
  explicit RowReader(const Table<S>& table) : data(table.data), stride(table.dim) {}

  PADDLE_EXT_INLINE auto row(int64_t id) const {
    return [from = data + id * stride](int64_t column, auto n)
               PADDLE_EXT_LAMBDA { return load(from + column, n); };
  }

  template <class Strip>
  PADDLE_EXT_INLINE void prefetch_strip(int64_t id, const Strip& strip) const {
    prefetch_lines<Strip::kVectors * kLanes<Wide<S>> * sizeof(S)>(
        uintptr_t(data) + (uintptr_t(id) * stride + strip.first) * sizeof(S), strip.width() * sizeof(S));
  }

  const S* data;
  int64_t stride;
};

template <int kBits>
struct RowReader<Codes<kBits>> {
  explicit RowReader(const Table<Codes<kBits>>& table)
      : data(reinterpret_cast<const uint8_t*>(table.data)), stride(quantized_row_bytes(table.dim, kBits)) {}

  PADDLE_EXT_INLINE auto row(int64_t id) const {
    const uint8_t* from = data + id * stride;
    float scale_and_offset[2];
    memcpy(scale_and_offset, from + stride - sizeof scale_and_offset, sizeof scale_and_offset);
    return [from, scale = splat(scale_and_offset[0]), offset = splat(scale_and_offset[1])](
               int64_t column, auto n) PADDLE_EXT_LAMBDA {
      return fma(load_codes<kBits>(from + uint64_t(column) * kBits / 8, n), scale, offset);
    };
  }

  template <class Strip>
  PADDLE_EXT_INLINE void prefetch_strip(int64_t id, const Strip& strip) const {
    const uintptr_t from = uintptr_t(data) + uintptr_t(id) * stride;
    // Taken as the rest of the row, so that the last line asked for is that of the scale.
    const int64_t skipped = strip.first * kBits / 8;
    prefetch_lines<Strip::kVectors * kLanes<float> * kBits / 8>(from + skipped, stride - skipped);
  }

  const uint8_t* data;
  int64_t stride;
};

// A task: some consecutive bags of one table, with their ids checked and their padding left out.
template <class S>
class BagRun {
 public:
  BagRun(const Problem<S>& p, int64_t index, int64_t first_sample, int64_t samples)
      : table(p.tables[index]),
        reader(table),
        first_bag(index * p.bags.batch + first_sample),
        count(samples),
        first_output(first_sample * p.width + table.column) {
    const Bags bags = p.bags;
    const int64_t* offsets = bags.offsets + first_bag;
    const int64_t rows = table.rows, size = offsets[count] - offsets[0];
    // The first rows are on their way while the ids are checked.
    for (int64_t i = 0; i < lesser(kAhead, size); ++i)
      prefetch(reader.data, uint64_t(bags.ids[offsets[0] + i]) * reader.stride, lesser(reader.stride, 128));
    scratch_ = Buffer<uint32_t>(2 * size + kAhead + count + 1);
    ids = scratch_.data();
    positions = ids + size + kAhead;
    starts = positions + size;
    bool bad = false;
    if (bags.padding == kNoPadding) {
      const int64_t first = offsets[0];
      uint64_t largest = 0;
      for (int64_t i = 0; i < size; ++i) {
        const uint64_t id = bags.ids[first + i];
        largest = id > largest ? id : largest;
        ids[i] = id;
        positions[i] = first + i;
      }
      for (int64_t b = 0; b <= count; ++b) starts[b] = offsets[b] - first;
      bad = size > 0 && !within(largest, rows);
    } else {
      uint32_t kept = 0;
      starts[0] = 0;
      for (int64_t b = 0; b < count; ++b) {
        for (int64_t i = offsets[b], end = offsets[b + 1]; i < end; ++i) {
          const int64_t id = bags.ids[i];
          ids[kept] = id;
          positions[kept] = i;
          kept += id != bags.padding;  // The next id overwrites padding, which saves a branch.
          bad |= (id != bags.padding) & !within(id, rows);
        }
        starts[b + 1] = kept;
      }
    }
    if (bad) check_ids(bags, index, rows);
    memset(ids + starts[count], 0, kAhead * sizeof *ids);
  }

  // Calls body(strip) for each strip of columns, after asking for its first rows.
  template <int kMaxVectors, class Body>
  PADDLE_EXT_INLINE void for_each_strip(const Body& body) const {
    for_strips<Wide<S>, kMaxVectors>(table.dim, [&](auto strip) {
      for (int i = 0; strip.first > 0 && i < kAhead; ++i) reader.prefetch_strip(ids[i], strip);
      body(strip);
    });
  }

  static constexpr int kAhead = 64;
  const Table<S> table;
  const RowReader<S> reader;
  const int64_t first_bag, count, first_output;
  uint32_t *ids, *positions, *starts;  // Bag b holds ids[starts[b], starts[b + 1]).

 private:
  Buffer<uint32_t> scratch_;
};

template <class S, class Body>
void for_bag_runs(const Problem<S>& p, const Body& body) {
  const Bags& bags = p.bags;
  const int64_t ids_per_bag = ceil_div(bags.size, greater(1, bags.tables * bags.batch));
  const int64_t grain =
      greater(1, 8 * kTaskElements / ((ids_per_bag + 1) * greater(64, p.width / bags.tables)));
  parallel_for(ceil_div(bags.batch, grain) * bags.tables, [&](int64_t task) {
    const int64_t runs = ceil_div(bags.batch, grain), first = task % runs * grain;
    body(BagRun<S>(p, task / runs, first, lesser(grain, bags.batch - first)));
  });
}

template <class S, class Strip>
void sum_bags(const Forward<S>& args, const BagRun<S>& run, const Strip strip) {
  using T = Wide<S>;
  const auto [bags, tables, weights, width] = args.problem;
  const RowReader<S> reader = run.reader;
  const uint32_t *ids = run.ids, *positions = run.positions;
  const bool divides = bags.mode != Mode::kSum;
  for (int64_t b = 0; b < run.count; ++b) {
    prefetch(args.out, run.first_output + (b + 8) * width + strip.first, strip.width());
    Vec<T> total[Strip::kVectors] = {};
    const int64_t end = run.starts[b + 1], position_end = bags.offsets[run.first_bag + b + 1];
    int64_t i = run.starts[b];
    for (int64_t position = bags.offsets[run.first_bag + b] + kRun; i < end; position += kRun) {
      const int64_t stop = position >= position_end
                               ? end
                               : std::lower_bound(positions + i, positions + end, position) - positions;
      Vec<T> sum[Strip::kVectors] = {};
      for (const T* factors = weights; i < stop; ++i) {
        reader.prefetch_strip(ids[i + run.kAhead], strip);
        const auto row = reader.row(ids[i]);
        const Vec<T> weight = splat<T>(factors ? factors[positions[i]] : 1);
        strip.each([&](int v, int64_t column, auto n)
                       PADDLE_EXT_LAMBDA { sum[v] = fma(weight, row(column, n), sum[v]); });
      }
      strip.each([&](int v, int64_t, auto) PADDLE_EXT_LAMBDA { total[v] += sum[v]; });
    }
    const T by = divides ? divisor(bags, weights, run.first_bag + b) : 1;
    auto* out = args.out + run.first_output + b * width;
    strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
      if (by != 1) total[v] = by == 0 ? Vec<T>{} : total[v] / by;
      store(out + column, total[v], n);
    });
  }
}

// The first of tied values wins, and so does the first NaN. A minimum is the maximum of the negated values.
template <class S, class Strip>
void pick_winners(const Forward<S>& args, const BagRun<S>& run, const Strip strip) {
  using T = Wide<S>;
  const T sign = args.problem.bags.mode == Mode::kMax ? 1 : -1;
  const RowReader<S> reader = run.reader;
  for (int64_t b = 0; b < run.count; ++b) {
    const int64_t begin = run.starts[b], end = run.starts[b + 1],
                  first = run.first_output + b * args.problem.width;
    Vec<T> best[Strip::kVectors];
    Mask<T> winner[Strip::kVectors];
    strip.each([&](int v, int64_t, auto) PADDLE_EXT_LAMBDA {
      best[v] = splat<T>(begin < end ? -kInfinity<T> : sign * 0);
      winner[v] = Mask<T>{} + (begin < end ? int32_t(run.positions[begin]) : -1);
    });
    for (int64_t i = begin; i < end; ++i) {
      reader.prefetch_strip(run.ids[i + run.kAhead], strip);
      const auto row = reader.row(run.ids[i]);
      const Mask<T> position = Mask<T>{} + int32_t(run.positions[i]);
      strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
        // best == best is false where a NaN has already won.
        const Vec<T> value = best[v] == best[v] ? row(column, n) * sign : best[v];
        const Mask<T> challenger = best[v] == best[v] ? position : winner[v];
        winner[v] = value <= best[v] ? winner[v] : challenger;
        best[v] = value <= best[v] ? best[v] : value;
      });
    }
    strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
      store(args.out + first + column, best[v] * sign, n);
      if (!args.winners) return;
      store_pack(args.winners + first + column, __builtin_convertvector(winner[v], Pack<int32_t, kLanes<T>>),
                 n);
    });
  }
}

// Turns a bag's dots into its weights' gradients.
template <class T>
void through_divisor(const Bags& bags, const T* weights, int64_t bag, T* dots) {
  const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
  const double by = divisor(bags, weights, bag),
               weighted_dots = weighted_dots_of(bags, weights, dots, begin, end);
  for (int64_t i = begin; i < end; ++i)
    dots[i] = bags.pads(bags.ids[i]) ? 0 : weight_gradient(bags.mode, weights[i], dots[i], by, weighted_dots);
}

}  // namespace

template <class S>
void kernel(Target, const embedding_bag::Forward<S>& args) {
  for_bag_runs(args.problem, [&](const BagRun<S>& run) {
    if (args.problem.bags.picks_winners()) {
      run.template for_each_strip<kWinnerVectors>([&](auto strip) { pick_winners(args, run, strip); });
    } else {
      run.template for_each_strip<kSumVectors>([&](auto strip) { sum_bags(args, run, strip); });
    }
  });
}

template <class S>
void kernel(Target, const embedding_bag::WeightsBackward<S>& args) {
  using T = Wide<S>;
  const embedding_bag::Problem<S>& p = args.problem;
  parallel_zero(args.weights_grad, p.bags.size);
  for_bag_runs(p, [&](const BagRun<S>& run) {
    for (int64_t b = 0; b < run.count; ++b) {
      const auto* grad = args.out_grad + run.first_output + b * p.width;
      for (int64_t i = run.starts[b]; i < run.starts[b + 1]; ++i) {
        prefetch(run.reader.data, run.ids[i + run.kAhead] * run.reader.stride, run.reader.stride);
        const auto row = run.reader.row(run.ids[i]);
        Lanes<T> dot;
        for_lanes<T>(run.table.dim, [&](int64_t at, auto n, int part) PADDLE_EXT_LAMBDA {
          dot.part[part] = fma(pad(row(at, n), n, 0), load(grad + at, n), dot.part[part]);
        });
        args.weights_grad[run.positions[i]] = dot.sum();
      }
      if (p.bags.divides()) through_divisor(p.bags, p.weights, run.first_bag + b, args.weights_grad);
    }
  });
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(embedding_bag::Forward);
PADDLE_EXT_EXPORT_FLOATS_AND_HALVES(embedding_bag::WeightsBackward);
PADDLE_EXT_EXPORT(embedding_bag::Forward<paddle_ext::embedding_bag::Codes<8>>);
PADDLE_EXT_EXPORT(embedding_bag::Forward<paddle_ext::embedding_bag::Codes<4>>);
PADDLE_EXT_EXPORT(embedding_bag::WeightsBackward<paddle_ext::embedding_bag::Codes<8>>);
PADDLE_EXT_EXPORT(embedding_bag::WeightsBackward<paddle_ext::embedding_bag::Codes<4>>);
