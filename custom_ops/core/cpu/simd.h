// Vectors of the native width, over the GCC/Clang vector extensions. The only file with intrinsics.
// Every function gives the same bits on every instruction set, except that the baseline's fma rounds twice.
#pragma once

#include <array>

#include "core/math.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PADDLE_EXT_INLINE inline __attribute__((always_inline))
#define PADDLE_EXT_LAMBDA __attribute__((always_inline))
#define PADDLE_EXT_UNROLL _Pragma("GCC unroll 32")

namespace paddle_ext::PADDLE_EXT_TARGET {

#if defined(PADDLE_EXT_AVX512)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(PADDLE_EXT_AVX2)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(PADDLE_EXT_NEON)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int kCount>
struct PackOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount>
using Pack = typename PackOf<T, kCount>::type;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
using Vec = Pack<T, kLanes<T>>;
// Signed integers as wide as T: what comparing two Vec<T> gives.
template <class T>
using Mask = decltype(Vec<T>{} < Vec<T>{});
template <class T>
using BitsOf = Vec<std::make_unsigned_t<Lane<Mask<T>>>>;

// In place of a count of lanes: all of them.
struct Full {};

template <class T>
PADDLE_EXT_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};  // Unlike a sum, this keeps -0.
}

template <class V>
PADDLE_EXT_INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(Lane<V>) == 4;
  // clang-format off
#if defined(PADDLE_EXT_AVX512)
  if constexpr (kSingle) return _mm512_fmadd_ps(a, b, c); else return _mm512_fmadd_pd(a, b, c);
#elif defined(PADDLE_EXT_AVX2)
  if constexpr (kSingle) return _mm256_fmadd_ps(a, b, c); else return _mm256_fmadd_pd(a, b, c);
#elif defined(PADDLE_EXT_NEON)
  if constexpr (kSingle) return vfmaq_f32(c, a, b); else return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
  // clang-format on
}

// Whether a comparison held in every lane. It guards short cuts that only AVX2 gains from, since its selects
// are dear and this test is cheap. Elsewhere it is always false.
template <class M>
PADDLE_EXT_INLINE bool surely_all([[maybe_unused]] M holds) {
#if defined(PADDLE_EXT_AVX2) && !defined(PADDLE_EXT_AVX512)
  return _mm256_movemask_ps(__m256(holds)) == 0xff;
#else
  return false;
#endif
}

// Whether a comparison held in any lane.
template <class M>
PADDLE_EXT_INLINE bool any(M holds) {
  uint64_t words[sizeof holds / 8], merged = 0;
  memcpy(words, &holds, sizeof holds);
  PADDLE_EXT_UNROLL
  for (uint64_t word : words) merged |= word;
  return merged;
}

// Both give `b` if either is NaN.
template <class V>
PADDLE_EXT_INLINE V max(V a, V b) {
  return a > b ? a : b;
}
template <class V>
PADDLE_EXT_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
PADDLE_EXT_INLINE V sqrt(V x) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(Lane<V>) == 4;
  // clang-format off
#if defined(PADDLE_EXT_AVX512)
  if constexpr (kSingle) return _mm512_maskz_sqrt_ps(-1, x); else return _mm512_maskz_sqrt_pd(-1, x);
#elif defined(PADDLE_EXT_AVX2)
  if constexpr (kSingle) return _mm256_sqrt_ps(x); else return _mm256_sqrt_pd(x);
#else
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) x[lane] = kSingle ? __builtin_sqrtf(x[lane]) : __builtin_sqrt(x[lane]);
  return x;
#endif
  // clang-format on
}

// x * 2^n, rounded once, for x near 1 and whole n within twice the exponent's range.
template <class V>
PADDLE_EXT_INLINE V times_power_of_two(V x, V n) {
  using T = Lane<V>;
#if defined(PADDLE_EXT_AVX512)
  // clang-format off
  if constexpr (sizeof(T) == 4) return _mm512_maskz_scalef_ps(-1, x, n); else return _mm512_maskz_scalef_pd(-1, x, n);
  // clang-format on
#else
  using Bits = BitsOf<T>;
  constexpr int kDigits = std::numeric_limits<T>::digits - 1,
                kBias = std::numeric_limits<T>::max_exponent - 1;
  // The sum's low bits hold n + 2 * bias, which splits into two biased exponents.
  const Bits both = Bits(n + (T(int64_t{1} << kDigits) + 2 * kBias)) & 0xffff;
  const Bits half = both >> 1;
  return x * V(half << kDigits) * V((both - half) << kDigits);
#endif
}

// The first `count` elements at `from`, then zeros. No other memory is touched.
template <int kCount, class T>
PADDLE_EXT_INLINE Pack<T, kCount> load_pack(const T* from, Full) {
  Pack<T, kCount> pack;
  memcpy(&pack, from, sizeof pack);
  return pack;
}

template <int kCount, class T>
PADDLE_EXT_INLINE Pack<T, kCount> load_pack(const T* from, int count) {
  using P = Pack<T, kCount>;
#if defined(PADDLE_EXT_AVX512)
  const uint64_t lanes = (uint64_t{1} << count) - 1;
  // clang-format off
  if constexpr (sizeof(P) == 64 && sizeof(T) == 8) return P(_mm512_maskz_loadu_pd(lanes, from));
  else if constexpr (sizeof(P) == 64) return P(_mm512_maskz_loadu_ps(lanes, from));
  else if constexpr (sizeof(T) == 4) return P(_mm256_maskz_loadu_ps(lanes, from));
  else if constexpr (sizeof(T) == 2) return P(_mm256_maskz_loadu_epi16(lanes, from));
  else return P(_mm_maskz_loadu_epi8(lanes, from));
  // clang-format on
#else
  if (count == kCount) return load_pack<kCount>(from, Full{});
#if defined(PADDLE_EXT_AVX2)
  if constexpr (sizeof(P) == 32) {
    const auto words = Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < count * int(sizeof(T) / 4);
    return P(_mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(words)));
  }
#endif
  P pack{};
  for (int lane = 0; lane < kCount; ++lane) pack[lane] = lane < count ? from[lane] : T{};
  return pack;
#endif
}

template <class T, class P>
PADDLE_EXT_INLINE void store_pack(T* to, P pack, Full) {
  memcpy(to, &pack, sizeof pack);
}

template <class T, class P>
PADDLE_EXT_INLINE void store_pack(T* to, P pack, int count) {
#if defined(PADDLE_EXT_AVX512)
  const uint64_t lanes = (uint64_t{1} << count) - 1;
  // clang-format off
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, lanes, __m512d(pack));
  else if constexpr (sizeof(P) == 64) _mm512_mask_storeu_ps(to, lanes, __m512(pack));
  else if constexpr (sizeof(T) == 4) _mm256_mask_storeu_ps(to, lanes, __m256(pack));
  else _mm256_mask_storeu_epi16(to, lanes, __m256i(pack));
  // clang-format on
#else
  if (count * sizeof(T) == sizeof pack) return store_pack(to, pack, Full{});
#if defined(PADDLE_EXT_AVX2)
  if constexpr (sizeof(P) == 32) {
    const auto words = Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < count * int(sizeof(T) / 4);
    return _mm256_maskstore_ps(reinterpret_cast<float*>(to), __m256i(words), __m256(pack));
  }
#endif
  memcpy(to, &pack, count * sizeof(T));
#endif
}

// Zero-extends each element to 32 bits.
template <class P>
PADDLE_EXT_INLINE Vec<uint32_t> extend(P pack) {
  // clang-format off
#if defined(PADDLE_EXT_AVX512)
  if constexpr (sizeof(P) == 32) return Vec<uint32_t>(_mm512_maskz_cvtepu16_epi32(-1, __m256i(pack)));
  else return Vec<uint32_t>(_mm512_maskz_cvtepu8_epi32(-1, __m128i(pack)));
#elif defined(PADDLE_EXT_AVX2)
  if constexpr (sizeof(P) == 16) return Vec<uint32_t>(_mm256_cvtepu16_epi32(__m128i(pack)));
  else return Vec<uint32_t>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(pack))));
#else
  return __builtin_convertvector(pack, Vec<uint32_t>);
#endif
  // clang-format on
}

// Loads and widens a vector of stored values.
template <class S, class Count = Full>
PADDLE_EXT_INLINE Vec<Wide<S>> load(const S* from, Count count = {}) {
  if constexpr (std::is_floating_point_v<S>) {
    return load_pack<kLanes<S>>(from, count);
  } else {
    const auto bits = load_pack<kLanes<float>>(reinterpret_cast<const uint16_t*>(from), count);
    if constexpr (std::is_same_v<S, BFloat16>) return Vec<float>(extend(bits) << 16);
#if defined(PADDLE_EXT_AVX512)
    return _mm512_maskz_cvtph_ps(-1, __m256i(bits));
#elif defined(PADDLE_EXT_AVX2)
    return _mm256_cvtph_ps(__m128i(bits));
#elif defined(PADDLE_EXT_NEON)
    return vcvt_f32_f16(float16x4_t(bits));
#else
    const Vec<uint32_t> sign = (extend(bits) & 0x8000) << 16, rest = (extend(bits) & 0x7fff) << 13;
    return Vec<float>(sign |
                      (rest >= 0x0f800000 ? rest | 0x7f800000 : Vec<uint32_t>(Vec<float>(rest) * 0x1p112f)));
#endif
  }
}

template <class S, class Count = Full>
PADDLE_EXT_INLINE void store(S* to, Vec<Wide<S>> value, Count count = {}) {
  using Halves = Pack<uint16_t, kLanes<float>>;
  if constexpr (std::is_floating_point_v<S>) {
    store_pack(to, value, count);
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    const auto bits = Vec<uint32_t>(value);
    const auto rounded = value != value ? splat(0x7fc0u) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    store_pack(to, __builtin_convertvector(rounded, Halves), count);
  } else {
#if defined(PADDLE_EXT_AVX512)
    store_pack(to, _mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT), count);
#elif defined(PADDLE_EXT_AVX2)
    store_pack(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT), count);
#elif defined(PADDLE_EXT_NEON)
    store_pack(to, vcvt_f16_f32(value), count);
#else
    Halves halves{};
    for (int lane = 0; lane < kLanes<float>; ++lane) halves[lane] = narrow<S>(value[lane]).bits;
    store_pack(to, halves, count);
#endif
  }
}

// Unsigned codes of 8 bits, or of 4 with the even one in a byte's low half, as floats.
// Up to 7 bytes past the last code may be read, and lanes past `count` are arbitrary.
template <int kBits, class Count>
PADDLE_EXT_INLINE Vec<float> load_codes(const uint8_t* from, [[maybe_unused]] Count count) {
  using Bytes = Pack<uint8_t, kLanes<float>>;
  Bytes codes;
  if constexpr (kBits == 8) {
    codes =
        kLanes<float> > 8 ? load_pack<kLanes<float>>(from, count) : load_pack<kLanes<float>>(from, Full{});
  } else {
#if defined(__x86_64__)
    const __m128i pairs = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    const __m128i spread = _mm_unpacklo_epi8(pairs, _mm_srli_epi16(pairs, 4)) & _mm_set1_epi8(15);
    memcpy(&codes, &spread, sizeof codes);
#else
    codes = Bytes{from[0], uint8_t(from[0] >> 4), from[1], uint8_t(from[1] >> 4)} & 15;
#endif
  }
  return __builtin_convertvector(Vec<int32_t>(extend(codes)), Vec<float>);
}

// Stores a kernel's output. One too large for the cache goes round it, which saves reading it first.
class Writer {
 public:
  explicit Writer(int64_t output_bytes) : streaming_(output_bytes >= (int64_t{12} << 20)) {}
  ~Writer() {
#if defined(__x86_64__)
    if (streaming_) _mm_sfence();
#endif
  }

  template <class S, class Count = Full>
  PADDLE_EXT_INLINE void operator()(S* to, Vec<Wide<S>> value, Count count = {}) const {
#if defined(PADDLE_EXT_AVX512) || defined(PADDLE_EXT_AVX2)
    if constexpr (std::is_floating_point_v<S> && std::is_same_v<Count, Full>) {
      if (streaming_ && reinterpret_cast<uintptr_t>(to) % kVectorBytes == 0) {
#if defined(PADDLE_EXT_AVX512)
        return _mm512_stream_ps(reinterpret_cast<float*>(to), __m512(value));
#else
        return _mm256_stream_ps(reinterpret_cast<float*>(to), __m256(value));
#endif
      }
    }
#endif
    store(to, value, count);
  }

 private:
  [[maybe_unused]] const bool streaming_;
};

// table[places[i]] in each lane.
template <class V>
PADDLE_EXT_INLINE V look_up(V table, V places) {
#if defined(__clang__)
  V found;
  for (int lane = 0; lane < kLanes<Lane<V>>; ++lane) found[lane] = table[places[lane]];
  return found;
#else
  return __builtin_shuffle(table, places);
#endif
}

// a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1], and so on.
template <int kFirst, class V, int... kPlaces>
PADDLE_EXT_INLINE V interleave(V a, V b, std::integer_sequence<int, kPlaces...>) {
  constexpr int kCount = sizeof...(kPlaces);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kPlaces / 2 + kPlaces % 2 * kCount)...);
#else
  return __builtin_shuffle(a, b, Mask<Lane<V>>{(kFirst + kPlaces / 2 + kPlaces % 2 * kCount)...});
#endif
}

// Of a square matrix, by as many perfect shuffles as a lane's number has bits.
template <class V, int kCount>
PADDLE_EXT_INLINE void transpose(V (&rows)[kCount]) {
  constexpr std::make_integer_sequence<int, kCount> kPlaces;
  PADDLE_EXT_UNROLL
  for (int step = 1; step < kCount; step *= 2) {
    V shuffled[kCount];
    PADDLE_EXT_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      shuffled[2 * i] = interleave<0>(rows[i], rows[i + kCount / 2], kPlaces);
      shuffled[2 * i + 1] = interleave<kCount / 2>(rows[i], rows[i + kCount / 2], kPlaces);
    }
    PADDLE_EXT_UNROLL
    for (int i = 0; i < kCount; ++i) rows[i] = shuffled[i];
  }
}

template <class T>
PADDLE_EXT_INLINE Vec<T> lane_numbers() {
  static constexpr T kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_pack<kLanes<T>>(kNumbers, Full{});
}

// Stores first[i], second[i] for each lane where `kept` holds, in order, and returns how many they are. It
// may write two whole vectors.
PADDLE_EXT_INLINE int store_pairs_where(int32_t* to, Vec<int32_t> first, Vec<int32_t> second,
                                        Vec<int32_t> kept) {
#if defined(PADDLE_EXT_AVX512)
  const __mmask16 lanes = _mm512_movepi32_mask(__m512i(kept));
  const __m512i a = _mm512_maskz_compress_epi32(lanes, __m512i(first)),
                b = _mm512_maskz_compress_epi32(lanes, __m512i(second));
  const Vec<int32_t> low{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  _mm512_storeu_si512(to, _mm512_permutex2var_epi32(a, __m512i(low), b));
  _mm512_storeu_si512(to + 16, _mm512_permutex2var_epi32(a, __m512i(low + 8), b));
  return __builtin_popcount(lanes);
#elif defined(PADDLE_EXT_AVX2)
  // For each set of lanes, a byte for each with its number. They are placed so that unpacking orders them.
  static constexpr auto kNumbers = [] {
    constexpr int kPlaces[] = {0, 1, 4, 5, 2, 3, 6, 7};
    std::array<uint64_t, 256> numbers{};
    for (int lanes = 0; lanes < 256; ++lanes) {
      for (uint64_t lane = 0, next = 0; lane < 8; ++lane) {
        if (lanes >> lane & 1) numbers[lanes] |= lane << 8 * kPlaces[next++];
      }
    }
    return numbers;
  }();
  const int lanes = _mm256_movemask_ps(__m256(kept));
  const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kNumbers[lanes]));
  const __m256i a = _mm256_permutevar8x32_epi32(__m256i(first), order),
                b = _mm256_permutevar8x32_epi32(__m256i(second), order);
  store_pack(to, _mm256_unpacklo_epi32(a, b), Full{});
  store_pack(to + 8, _mm256_unpackhi_epi32(a, b), Full{});
  return __builtin_popcount(lanes);
#else
  int count = 0;
  for (int lane = 0; lane < kLanes<int32_t>; count -= kept[lane++]) {
    to[2 * count] = first[lane];
    to[2 * count + 1] = second[lane];
  }
  return count;
#endif
}

}  // namespace paddle_ext::PADDLE_EXT_TARGET
