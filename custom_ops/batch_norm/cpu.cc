// Bound by memory: one pass for the sums and one for the result, in each direction.
// Every pass subtracts a nearby value from x before it multiplies, or a large mean would swamp the variance.
#include <algorithm>
#include <numeric>

#include "batch_norm/formulas.h"
#include "core/cpu/kernel.h"

namespace paddle_ext::PADDLE_EXT_TARGET {
namespace {

using namespace batch_norm;

// Sums run over this many rows in the wide type, and are then merged in double.
constexpr int64_t kBlockRows = 256;
constexpr int64_t kPrefetchBytes = 4096;

// For each block of rows, the sums of a and of a * (x - centre), where a = term(offset, count, x - centre).
template <class S>
struct BlockSums {
  using T = Wide<S>;

  template <class Centre, class Term>
  BlockSums(const Matrix<S>& m, const Centre& centre_of, const Term& term)
      : blocks(ceil_div(m.rows, kBlockRows)), plain(blocks * m.channels), centred(blocks * m.channels) {
    parallel_blocks(blocks, rows_per_task(kBlockRows * m.channels / 2), [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        for_strips<T, kRegisters / 4>(m.channels,
                                      [&](auto strip) { sum(m, block, strip, centre_of(block), term); });
      }
    });
  }

  const int64_t blocks;
  const Buffer<T> plain, centred;

 private:
  template <class Strip, class Centre, class Term>
  void sum(const Matrix<S> m, int64_t block, const Strip strip, const Centre* centres,
           const Term term) const {
    Vec<T> first[Strip::kVectors] = {}, second[Strip::kVectors] = {}, centre[Strip::kVectors];
    strip.each([&](int v, int64_t column, auto n)
                   PADDLE_EXT_LAMBDA { centre[v] = load(centres + column, n); });
    for (int64_t row = block * kBlockRows, end = lesser(m.rows, row + kBlockRows); row < end; ++row) {
      strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
        const int64_t at = row * m.channels + column;
        prefetch(m.x, at + kPrefetchBytes / sizeof(S));
        const Vec<T> deviation = load(m.x + at, n) - centre[v];
        const Vec<T> a = term(at, n, deviation);
        first[v] += a;
        second[v] = fma(a, deviation, second[v]);
      });
    }
    strip.each([&](int v, int64_t column, auto n) PADDLE_EXT_LAMBDA {
      store(&plain[block * m.channels + column], first[v], n);
      store(&centred[block * m.channels + column], second[v], n);
    });
  }
};

// It calls line_of once for each channel, even if there is no `out`.
// The coefficients repeat until they fill whole vectors, so the matrix is one flat array whatever its width.
template <bool kWithX, bool kWithGrad, class S, class LineOf>
void apply(const Matrix<S>& m, const S* grad, S* out, const LineOf& line_of) {
  using T = Wide<S>;
  if (m.channels == 0) return;
  const int64_t period = std::lcm(m.channels, int64_t{kLogicalLanes}), size = m.rows * m.channels;
  const Buffer<T> table(4 * period);
  T *centre = table.data(), *slope = centre + period, *shift = slope + period, *gain = shift + period;
  for (int64_t channel = 0; channel < m.channels; ++channel) {
    const Line<T> line = line_of(channel);
    for (int64_t i = channel; i < period; i += m.channels) {
      centre[i] = line.centre;
      slope[i] = line.slope;
      shift[i] = line.shift;
      gain[i] = line.gain;
    }
  }
  if (!out) return;
  parallel_blocks(size, round_up(kTaskElements, period), [=, x = m.x](int64_t begin, int64_t end) {
    const Writer writer(size * sizeof(S));
    int64_t phase = 0;
    for_vectors<T>(end - begin, [&](int64_t offset, auto n) PADDLE_EXT_LAMBDA {
      const int64_t at = begin + offset;
      Vec<T> value = load(shift + phase);
      if constexpr (kWithX) {
        prefetch(x, at + kPrefetchBytes / sizeof(S));
        value = fma(load(x + at, n) - load(centre + phase), load(slope + phase), value);
      }
      if constexpr (kWithGrad) value = fma(load(grad + at, n), load(gain + phase), value);
      writer(out + at, value, n);
      phase = phase + kLanes<T> == period ? 0 : phase + kLanes<T>;
    });
  });
}

}  // namespace

template <class S>
void kernel(Target, const batch_norm::Moments<S>& args) {
  using T = Wide<S>;
  const Matrix<S>& m = args.matrix;
  const auto first_row = [&](int64_t block) { return m.x + block * kBlockRows * m.channels; };
  const BlockSums<S> sums(m, first_row,
                          [](int64_t, auto, Vec<T> deviation) PADDLE_EXT_LAMBDA { return deviation; });
  // Adds term(channel, rows, centre, sum, sum of squares) over the blocks.
  const auto merge = [&](double* totals, const auto& term) {
    std::fill_n(totals, m.channels, 0.0);
    for (int64_t block = 0; block < sums.blocks; ++block) {
      const double rows = lesser(kBlockRows, m.rows - block * kBlockRows);
      const S* centre = first_row(block);
      const T* sum = &sums.plain[block * m.channels];
      const T* squares = &sums.centred[block * m.channels];
      for (int64_t c = 0; c < m.channels; ++c)
        totals[c] += term(c, rows, widen(centre[c]), sum[c], squares[c]);
    }
  };
  merge(args.mean, [&](int64_t c, double rows, double centre, double sum, double) {
    return sum_about(widen(m.x[c]), rows, centre, sum);
  });
  for (int64_t c = 0; c < m.channels; ++c) args.mean[c] = widen(m.x[c]) + args.mean[c] / m.rows;
  merge(args.variance, [&](int64_t c, double rows, double centre, double sum, double squares) {
    return squares_about(args.mean[c], rows, centre, sum, squares);
  });
  for (int64_t c = 0; c < m.channels; ++c) args.variance[c] = max(0.0, args.variance[c] / m.rows);
}

template <class S>
void kernel(Target, const batch_norm::Forward<S>& args) {
  apply</*kWithX=*/true, /*kWithGrad=*/false, S>(args.problem.matrix, nullptr, args.out,
                                                 [&](int64_t c) { return forward_line(args, c); });
}

template <class T>
void kernel(Target, const batch_norm::ForwardLines<T>& args) {
  for (int64_t c = 0; c < args.forward.problem.matrix.channels; ++c) write_line(args, c);
}

template <class S>
void kernel(Target, const batch_norm::Backward<S>& args) {
  using T = Wide<S>;
  const Problem<S>& p = args.problem;
  const int64_t channels = p.matrix.channels;
  const auto grad_sum = Buffer<double>::zeros(channels), grad_dot = Buffer<double>::zeros(channels);
  if (args.needs_sums()) {
    const std::vector<T> centres(p.mean, p.mean + channels);
    const BlockSums<S> sums(
        p.matrix, [&](int64_t) { return centres.data(); },
        [grad = args.out_grad](int64_t at, auto n, Vec<T>) PADDLE_EXT_LAMBDA {
          prefetch(grad, at + kPrefetchBytes / sizeof(S));
          return load(grad + at, n);
        });
    for (int64_t at = 0; at < sums.plain.size(); at += channels) {
      for (int64_t c = 0; c < channels; ++c) {
        grad_sum[c] += sums.plain[at + c];
        grad_dot[c] += sums.centred[at + c];
      }
    }
  }
  const auto line_of = [&](int64_t c) { return backward_line(args, c, grad_sum[c], grad_dot[c]); };
  if (args.batch_statistics)
    return apply</*kWithX=*/true, /*kWithGrad=*/true>(p.matrix, args.out_grad, args.x_grad, line_of);
  apply</*kWithX=*/false, /*kWithGrad=*/true>(p.matrix, args.out_grad, args.x_grad, line_of);
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET

PADDLE_EXT_EXPORT_ALL_FLOATS(batch_norm::Moments);
PADDLE_EXT_EXPORT_ALL_FLOATS(batch_norm::Forward);
PADDLE_EXT_EXPORT_FLOATS(batch_norm::ForwardLines);
PADDLE_EXT_EXPORT_ALL_FLOATS(batch_norm::Backward);
