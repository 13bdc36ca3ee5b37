// The vector type of the instruction set being compiled. All that differs between instruction sets is here.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__x86_64__)
// GCC 12 warns about the placeholder operands in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, ACCUMULATORS = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8, ACCUMULATORS = 12;
#else
constexpr int LANES = 4, ACCUMULATORS = 8;
#endif

#if defined(__AVX512BF16__)
constexpr bool HAS_BF16_DOT = true;
#else
constexpr bool HAS_BF16_DOT = false;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

enum class bf16 : uint16_t {};

constexpr float LOG2E = 1.44269504088896341f, LN2 = 0.693147180559945309f;

template <class V>
INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const bf16* from) { return Floats(__builtin_convertvector(read<Halves>(from), Words) << 16); }
INLINE Floats load_int8(const uint8_t* from) {
#if defined(__AVX512F__)
  return __builtin_convertvector(Ints(_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(from))), Floats);
#elif defined(__AVX2__)
  return __builtin_convertvector(Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)))), Floats);
#else
  return Floats{float(int8_t(from[0])), float(int8_t(from[1])), float(int8_t(from[2])), float(int8_t(from[3]))};
#endif
}
INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

INLINE void store(bf16* to, Floats v) {
#if defined(__AVX512BF16__)
  const auto rounded = _mm512_cvtneps_pbh(v);
#else
  const Words bits = Words(v);
  const Halves rounded = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
#endif
  std::memcpy(to, &rounded, sizeof rounded);
}

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) {
  const uint32_t bits = uint32_t(x) << 16;
  return read<float>(&bits);
}

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

// `fma` into the register that holds the sum. A tile fills AVX2's registers, and GCC, left to choose among the forms
// of the instruction, moves the sums about until one lands on the stack.
INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Adds the products of two pairs of bfloat16 to each lane. Defined where HAS_BF16_DOT.
#if defined(__AVX512BF16__)
INLINE Floats dot_pairs(Words a, Words b, Floats c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }
#else
Floats dot_pairs(Words a, Words b, Floats c);
#endif

// Returns `b` where either is NaN.
INLINE Floats larger(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE bool any_above(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Floats(a > b));
#else
  const Ints above = a > b;
  return above[0] | above[1] | above[2] | above[3];
#endif
}

// Each run of `half` lanes changes places with its neighbour.
INLINE Floats swapped(Floats v, int half) {
#if defined(__clang__)
  Floats partner;
  for (int i = 0; i < LANES; ++i) partner[i] = v[i ^ half];
  return partner;
#else
  return __builtin_shuffle(v, lane_numbers() ^ half);
#endif
}

// Combines the lanes as a balanced tree.
INLINE float reduce(Floats v, auto combine) {
  UNROLL for (int half = LANES / 2; half; half /= 2) v = combine(v, swapped(v, half));
  return v[0];
}
INLINE float lane_sum(Floats v) { return reduce(v, [](Floats a, Floats b) { return a + b; }); }
INLINE float lane_max(Floats v) { return reduce(v, [](Floats a, Floats b) { return larger(a, b); }); }

// 2^x for x < 128, and 0 from -127 down. Degree 6 is good to 2e-7 and degree 4 to 6e-5.
template <int DEGREE = 6>
INLINE Floats exp2(Floats x) {
  static constexpr float taylor[] = {1.f, LN2, 0.240226507f, 0.0555041087f, 0.00961812911f, 0.00133335581f,
                                     0.000154035304f};
  constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
  x = larger(splat(-127.f), x);
  const Floats shifted = x + ROUNDER, fraction = x - (shifted - ROUNDER);
  Floats sum = splat(taylor[DEGREE]);
  UNROLL for (int i = DEGREE - 1; i >= 0; --i) sum = fma(sum, fraction, splat(taylor[i]));
  return sum * Floats(Words(shifted) << 23);
}

INLINE Floats sigmoid_divisor(Floats x) { return 1.f + exp2(larger(splat(-80.f), x) * -LOG2E); }
INLINE Floats silu(Floats x) { return x / sigmoid_divisor(x); }
INLINE Floats tanh(Floats x) { return 2.f / (1.f + exp2(larger(splat(-40.f), x) * (-2 * LOG2E))) - 1.f; }

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

#if defined(__x86_64__)
INLINE void relax() { _mm_pause(); }

// Every thread rounds to nearest and flushes subnormals, whatever the process had set.
template <unsigned MODE>
struct FloatMode {
  const unsigned saved = _mm_getcsr();
  FloatMode() { _mm_setcsr(MODE); }
  ~FloatMode() { _mm_setcsr(saved); }
};
using FixedFloatMode = FloatMode<0x9fc0>;
// Allows subnormal inputs, for reading fp8. The compiler ignores modes, so code run in this one must not be inlined.
using SubnormalInputs = FloatMode<0x9f80>;
#else
INLINE void relax() {}
struct [[maybe_unused]] FixedFloatMode {};
using SubnormalInputs = FixedFloatMode;
#endif
