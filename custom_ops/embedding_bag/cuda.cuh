// What embedding_bag's CUDA kernels share. They take all of a call's features in one launch, and trust
// neither ids nor offsets.
#pragma once

#include "core/cuda/kernel.cuh"
#include "embedding_bag/embedding_bag.h"

namespace paddle_ext::embedding_bag {

using cuda::Packet;

// An item for each feature or table. The first is passed by value, so that a single one needs no upload.
template <class Item>
struct List {
  Item first;
  const Item* all;

  __device__ Item operator[](int64_t place) const { return all ? all[place] : first; }
};

template <class Item>
struct Uploaded {
  Uploaded(const std::vector<Item>& items, const cuda::Stream& stream)
      : array(items.size() > 1 ? items : std::vector<Item>(), stream), view{items[0], array.data} {}

  const cuda::Array<Item> array;
  const List<Item> view;
};

struct Range {
  int64_t begin, end;
};

// A problem, as the kernels see it.
template <class S>
struct View {
  __device__ int64_t offset(int64_t bag) const {
    if (!bags.offsets) return bag * regular_length;
    return bag < bags.count() || bags.has_last ? bags.offsets[bag] : bags.size;
  }

  // Empty if the bag's offsets are bad.
  __device__ Range range(int64_t bag) const {
    const int64_t begin = offset(bag), end = offset(bag + 1);
    return 0 <= begin && begin <= end && end <= bags.size ? Range{begin, end} : Range{};
  }

  // Whether offset i is good. It reports one that is not.
  __device__ bool check_offset(int64_t i, cuda::Reporter reporter) const {
    const int64_t value = offset(i), before = i > 0 ? offset(i - 1) : value;
    const bool is_given = i < bags.count() || bags.has_last;
    Flaw flaw;
    if (i == 0 && value != 0) {
      flaw = kFirstOffset;
    } else if (is_given && value < before) {
      flaw = kDecreasingOffset;
    } else if (value > bags.size) {
      flaw = kOffsetPastEnd;
    } else if (i == bags.count() && value != bags.size) {
      flaw = kLastOffset;
    } else {
      return true;
    }
    cuda::report(reporter, flaw, i, value, flaw == kDecreasingOffset ? before : bags.size);
    return false;
  }

  __device__ int64_t bag_of(int64_t position) const {
    if (!bags.offsets) return cuda::quotient(position, regular_length);
    return cuda::last_where(bags.count(), [&](int64_t bag) { return bags.offsets[bag] <= position; });
  }

  __device__ int64_t feature_of(int64_t bag) const {
    return bags.features > 1 ? cuda::quotient(bag, bags.batch) : 0;
  }

  // A bag's own threads take its first run. Each later run begins in a window of kRun positions of its own,
  // whose threads take it. This is the window's run, or an empty one.
  __device__ Range later_run(int64_t window, int64_t& bag) const {
    bag = bag_of(window * kRun);
    const Range whole = range(bag);
    if (whole.begin >= window * kRun) return {};
    const int64_t begin = whole.begin + round_up(window * kRun - whole.begin, kRun);
    return begin < whole.end ? Range{begin, lesser(whole.end, begin + kRun)} : Range{};
  }

  // 0 if no bag can have more than one run.
  PADDLE_EXT_ANYWHERE int64_t windows() const {
    return (bags.offsets ? bags.size : regular_length) > kRun ? ceil_div(bags.size, kRun) : 0;
  }

  Bags bags;
  List<Feature<S>> features;
  const Wide<S>* weights;
  int64_t width, widest, regular_length;
};

// A problem on the device, for the length of a call.
template <class S>
class Prepared {
  const Problem<S>& p_;
  const Uploaded<Feature<S>> features_;

 public:
  Prepared(const Problem<S>& p, const cuda::Stream& stream)
      : p_(p),
        features_(p.features, stream),
        view{p.bags, features_.view, p.weights, p.width, 0, p.bags.size / greater(1, p.bags.count())} {
    for (const Feature<S>& feature : p.features) view.widest = greater(view.widest, feature.dim);
  }

  // Calls body(std::integral_constant<int, n>), for the most columns that a thread can load at once.
  template <class Body, class... Pointees>
  void with_packets(const Body& body, const Pointees*... pointers) const {
    int64_t sizes = 0;
    uintptr_t addresses = 0;
    for (const Table<S>& table : p_.tables) {
      sizes |= table.dim;
      addresses |= uintptr_t(table.data);
    }
    if constexpr (std::is_same_v<S, Value<S>>) {
      cuda::with_packets<S>(sizes, body, reinterpret_cast<const S*>(addresses), pointers...);
    } else {  // With a multiple of eight codes, each row and its scale begin on a word.
      cuda::with_packets<float>(sizes % 8 != 0 || addresses % 4 != 0, body, pointers...);
    }
  }

  View<S> view;
};

// kCount columns of a row, as they are stored.
template <class S, int kCount>
struct Fetched {
  __device__ static Fetched from(const Table<S>& table, int64_t row, int64_t column) {
    return {cuda::load_stored<kCount>(table.data + row * table.dim + column)};
  }
  __device__ Packet<Wide<S>, kCount> values() const { return cuda::widened(stored); }

  Packet<S, kCount> stored;
};

template <int kBits, int kCount>
struct Fetched<Codes<kBits>, kCount> {
  // Little-endian, in one load if the row is aligned.
  template <int kBytes>
  __device__ static uint32_t word(const uint8_t* from) {
    if constexpr (kCount > 1)
      return *reinterpret_cast<const std::conditional_t<kBytes == 4, uint32_t, uint16_t>*>(from);
    uint32_t bits = 0;
    for (int i = 0; i < kBytes; ++i) bits |= uint32_t{from[i]} << 8 * i;
    return bits;
  }

  __device__ static Fetched from(const Table<Codes<kBits>>& table, int64_t row, int64_t column) {
    const int64_t stride = ceil_div(table.dim * kBits, 8) + 2 * sizeof(float);
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(table.data) + row * stride;
    return {word<(kCount * kBits + 7) / 8>(bytes + column * kBits / 8) >> column * kBits % 8,
            bit_cast<float>(word<4>(bytes + stride - 8)), bit_cast<float>(word<4>(bytes + stride - 4))};
  }

  __device__ Packet<float, kCount> values() const {
    Packet<float, kCount> wide;
    for (int c = 0; c < kCount; ++c)
      wide.at[c] = std::fma(float(codes >> c * kBits & ((1 << kBits) - 1)), scale, offset);
    return wide;
  }

  uint32_t codes;
  float scale, offset;
};

}  // namespace paddle_ext::embedding_bag
