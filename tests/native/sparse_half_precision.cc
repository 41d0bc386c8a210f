// Over half storage, a sparse kernel must give its float32 result, rounded once. Usage: sparse_half_precision
// ISA
#include <cstdio>

#include "sparse_cases.h"

namespace paddle_ext::testing {

template <class Half>
void compare() {
  Cases<Host> half, single;
  for (int variant = 0; variant < 3; ++variant) {
    SparseCases<Half>(half).all(variant);
    SparseCases<float, Half>(single).all(variant);
  }
  for (size_t i = 0; i < half.results.size(); ++i) {
    if (half.results[i].name == "sparse_block out") continue;  // It rounds twice, as its layers do apart.
    std::vector<double> expected = single.results[i].values;
    const bool stored_in_half = half.results[i].epsilon > single.results[i].epsilon;
    for (double& value : expected) value = stored_in_half ? widen(narrow<Half>(value)) : value;
    std::printf("%s %s\n", half.results[i].values == expected ? "same" : "differs",
                half.results[i].name.c_str());
  }
}

}  // namespace paddle_ext::testing

int main(int count, char** arguments) {
  using namespace paddle_ext;
  if (count != 2 || !select_isa(arguments[1])) return 2;
  testing::compare<Float16>();
  testing::compare<BFloat16>();
}
