// Built once per instruction set, like a kernel.
#include "math_error.h"

#include <cmath>
#include <cstdio>

#include "core/cpu/math.h"

namespace paddle_ext {

namespace PADDLE_EXT_TARGET {

template <class T, class Exact, class Ours, class Reference>
void measure(const char* name, uint64_t count, uint64_t step, const Ours& ours, const Reference& reference) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  using Limits = std::numeric_limits<T>;
  std::vector<double> worst(ceil_div(count, 1 << 16));
  parallel_blocks(count, 1 << 16, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kLanes<T>) {
      Vec<T> x{};
      for (int lane = 0; lane < kLanes<T>; ++lane) x[lane] = bit_cast<T>(Bits((first + lane) * step));
      if (first == 0) x[1] = kInfinity<T>;
      if (first == kLanes<T>) x[1] = -kInfinity<T>;
      const Vec<T> y = ours(x);
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const Exact exact = reference(Exact(x[lane]));
        const bool both_nan = std::isnan(y[lane]) && std::isnan(exact);
        const bool same_edge = y[lane] == T(exact) && (!std::isfinite(y[lane]) || exact == 0);
        if (both_nan || same_edge) continue;
        const Exact unit =
            std::ldexp(Exact{1}, greater(std::ilogb(exact), Limits::min_exponent - 1) - Limits::digits + 1);
        const double error = std::abs(y[lane] - exact) / unit;
        worst[begin >> 16] = std::fmax(worst[begin >> 16], error == error ? error : kInfinity<double>);
      }
    }
  });
  double largest = 0;
  for (double error : worst) largest = std::fmax(largest, error);
  std::printf("%s %.3f\n", name, largest);
}

void kernel(Target, const MeasureError& args) {
  const auto our_exp = [](auto x) { return Math::exp(x); };
  const auto our_log = [](auto x) { return Math::log(x); };
  const auto exact_exp = [](auto x) { return std::exp(x); };
  const auto exact_log = [](auto x) { return std::log(x); };
  const uint64_t floats = (uint64_t{1} << 32) / args.step, doubles = 1 << 22, stride = 0x9e3779b97f4a7c15;
  measure<float, double>("exp32", floats, args.step, our_exp, exact_exp);
  measure<float, double>("log32", floats, args.step, our_log, exact_log);
  measure<double, long double>("exp64", doubles, stride, our_exp, exact_exp);
  measure<double, long double>("log64", doubles, stride, our_log, exact_log);
}

}  // namespace PADDLE_EXT_TARGET
}  // namespace paddle_ext

PADDLE_EXT_EXPORT(MeasureError);
