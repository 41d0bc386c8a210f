// What each channel needs before the pass over the rows, for every processor.
#pragma once

#include <cmath>

#include "batch_norm/batch_norm.h"

namespace paddle_ext::batch_norm {

// out = (x - centre) * slope + shift + grad * gain.
template <class T>
struct Line {
  T centre, slope, shift, gain;
};

// The shift makes up for the rounding of the centre.
template <class T>
PADDLE_EXT_FORMULA Line<T> rounded_line(double centre, double slope, double shift, double gain) {
  return {T(centre), T(slope), T(shift + (T(centre) - centre) * slope), T(gain)};
}

template <class S>
PADDLE_EXT_FORMULA double inverse_deviation(const Problem<S>& p, int64_t channel) {
  return 1 / std::sqrt(p.variance[channel] + p.epsilon);
}

template <class S>
PADDLE_EXT_FORMULA double scale(const Problem<S>& p, int64_t channel) {
  return inverse_deviation(p, channel) * (p.weight ? p.weight[channel] : 1);
}

template <class T>
PADDLE_EXT_FORMULA void advance(const Running& running, double momentum, bool measured, double* used,
                                int64_t channel) {
  const T old = static_cast<const T*>(running.values)[channel];
  if (running.next)
    static_cast<T*>(running.next)[channel] = measured ? momentum * old + (1 - momentum) * used[channel] : old;
  if (!measured) used[channel] = old;
}

// Also advances the channel's running statistics.
template <class S>
PADDLE_EXT_FORMULA Line<Wide<S>> forward_line(const Forward<S>& args, int64_t channel) {
  const Problem<S>& p = args.problem;
  const auto update = [&](const Running& running, double* used) {
    if (!running.values) return;
    if (running.is_double) return advance<double>(running, args.momentum, args.measured, used, channel);
    advance<float>(running, args.momentum, args.measured, used, channel);
  };
  update(args.running_mean, p.mean);
  update(args.running_variance, p.variance);
  return rounded_line<Wide<S>>(p.mean[channel], scale(p, channel), args.bias ? args.bias[channel] : 0, 0);
}

template <class T>
PADDLE_EXT_FORMULA void write_line(const ForwardLines<T>& args, int64_t channel) {
  const int64_t channels = args.forward.problem.matrix.channels;
  const Line<T> line = forward_line(args.forward, channel);
  args.lines[channel] = line.centre;
  args.lines[channels + channel] = line.slope;
  args.lines[2 * channels + channel] = line.shift;
}

// Takes the sums of g and of g * (x - the rounded mean), and also writes the parameters' gradients.
// With y = (x - mean) / deviation and batch statistics, x_grad = scale * (g - mean(g) - y * mean(g * y)).
template <class S>
PADDLE_EXT_FORMULA Line<Wide<S>> backward_line(const Backward<S>& args, int64_t channel, double sum,
                                               double dot) {
  using T = Wide<S>;
  const Problem<S>& p = args.problem;
  const double mean = p.mean[channel], inverse = inverse_deviation(p, channel), gain = scale(p, channel);
  if (p.matrix.rows) dot = (dot + (T(mean) - mean) * sum) * inverse;
  if (args.weight_grad) args.weight_grad[channel] = dot;
  if (args.bias_grad) args.bias_grad[channel] = sum;
  if (!args.batch_statistics || !p.matrix.rows) return {0, 0, 0, T(gain)};
  const double per_row = -gain / p.matrix.rows;
  return rounded_line<T>(mean, per_row * dot * inverse, per_row * sum, gain);
}

// A run of rows has the sums of x - centre and of its square. These are its terms of the whole matrix's sums,
// of x - origin and of (x - mean)^2.
PADDLE_EXT_FORMULA double sum_about(double origin, double rows, double centre, double sum) {
  return rows * (centre - origin) + sum;
}
PADDLE_EXT_FORMULA double squares_about(double mean, double rows, double centre, double sum, double squares) {
  const double offset = centre - mean;
  return squares + offset * (2 * sum + rows * offset);
}

}  // namespace paddle_ext::batch_norm
