// Runs every CPU kernel on ragged sizes and prints a digest of each result. Usage: digests ISA THREADS
#include <algorithm>
#include <cstdio>
#include <map>

#include "kl_div/product.h"
#include "sparse_cases.h"
#include "table_cases.h"

namespace paddle_ext::testing {
namespace {

template <class T>
class CpuOnly {
 public:
  explicit CpuOnly(Cases<Host>& cases) : c(cases) {}

  void tables(int64_t dim, int variant) {
    using namespace embedding_bag;
    constexpr int64_t kRows = 900;
    const Upstream<T> upstream = c.embedding_bag<T>(kRows, dim, 1500, 50, variant, true);
    const RowsOutput<T> rows{c.put(std::vector<int64_t>(kRows)), c.blank<T>(kRows * dim)};
    run(RowsBackward<T>{
        upstream,
        [](void* given, const int64_t*, RowsOutput<T>* out) { *out = *static_cast<RowsOutput<T>*>(given); },
        const_cast<RowsOutput<T>*>(&rows)});
    T* state = c.draw<T>(kRows * (variant == 1 ? dim : 1), 0, 1);
    int64_t steps = 0;
    const TableStep<T> step{0.1, 0, 0, 1, {state}, &steps, 0, false};
    run(FusedUpdate<T>{upstream, variant, &step});
    run(Renorm<T>{upstream.problem, 1.5, 1 + variant * variant / 2.0});
    c.record("embedding_bag rows", rows.values, kRows * dim);
    c.record("embedding_bag updated", upstream.problem.tables[0].data, kRows * dim);
    quantized<8>(upstream.problem, kRows, dim);
    quantized<4>(upstream.problem, kRows, dim);
  }

  template <int kBits>
  void quantized(const embedding_bag::Problem<T>& like, int64_t rows, int64_t dim) {
    using namespace embedding_bag;
    const Bags& bags = like.bags;
    std::vector<Codes<kBits>> bytes(rows * quantized_row_bytes(dim, kBits));
    for (auto& code : bytes) code.byte = 48 + c.random.below(16);  // Any four make a modest float.
    Problem<Codes<kBits>> p{bags, {{c.put(bytes), rows, dim}}, {}};
    p.add_feature(0, like.features[0]);
    const Forward<Codes<kBits>> forward{p, c.blank<float>(bags.batch * dim), nullptr};
    run(forward);
    c.record("quantized out", forward.out, bags.batch * dim);
  }

  template <class S>
  void products() {
    const int64_t shapes[][3] = {{1, 1, 1}, {263, 131, 277}, {7, 4101, 33}};
    for (int i = 0; i < 12; ++i) {
      const auto [rows, depth, columns] = shapes[i / 4];
      const kl_div::Product<S> product{{c.draw<T>(rows * depth), rows, depth, i % 2 == 1},
                                       {c.draw<S>(depth * columns), depth, columns, i % 4 > 1},
                                       i % 4 == 2 ? c.draw<T>(columns) : nullptr,
                                       i % 4 == 2 ? 30.0 : 0,
                                       i % 2 == 1,
                                       c.draw<T>(rows * columns)};
      run(product);
      c.record("head_product out", product.out, rows * columns);
    }
  }

  void all() {
    for (int i = 0; i < 3; ++i) {
      const int64_t widths[] = {1, 33, 75};
      tables(widths[i], i);
      SparseCases<T>(c).all(i);
    }
  }

 private:
  Cases<Host>& c;
};

}  // namespace
}  // namespace paddle_ext::testing

int main(int count, char** arguments) {
  using namespace paddle_ext;
  if (count != 3 || !select_isa(arguments[1])) {
    std::puts("that instruction set is not available");
    return 2;
  }
  set_num_threads(std::stoi(arguments[2]));
  testing::Cases<testing::Host> cases;
  cases.all_ragged();
  testing::CpuOnly<float>(cases).all();
  testing::CpuOnly<double>(cases).all();
  testing::SparseCases<float>(cases).tensors(5000, 5);
  testing::CpuOnly<float>(cases).products<float>();
  testing::CpuOnly<float>(cases).products<BFloat16>();
  testing::CpuOnly<double>(cases).products<double>();
  testing::TableCases<testing::Host> collections;
  collections.collections<float>();
  for (testing::Result& result : collections.results)
    cases.results.push_back({"collections", result.values, 0});
  std::map<std::string, uint64_t> digests;
  for (const testing::Result& result : cases.results) {
    uint64_t& digest = digests[result.name];
    for (double value : result.values) {
      const uint64_t bits = value == value ? bit_cast<uint64_t>(value) : 1;  // NaNs are all alike.
      digest = (digest ^ digest >> 29 ^ bits) * 0x100000001b3;
    }
  }
  for (const auto& [name, digest] : digests)
    std::printf("%016llx %s\n", static_cast<unsigned long long>(digest), name.c_str());
}
