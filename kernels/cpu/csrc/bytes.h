// Vectors in which each 32-bit word is four bytes, or eight nibbles, along the summed dimension.
#pragma once
#include "tile.h"

constexpr float FP8_MOST = 448, TINY = 1e-30f;

inline bool has_vnni() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

// Returns the sum of the products of each two bytes. The left operand is unsigned, and the right is signed.
INLINE Shorts dot_twos(Words levels, Words x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maddubs_epi16(__m512i(levels), __m512i(x)));
#elif defined(__AVX2__)
  return Shorts(_mm256_maddubs_epi16(__m256i(levels), __m256i(x)));
#else
  return (Shorts(levels) & 255) * (Shorts(x << 8) >> 8) + (Shorts(levels >> 8) & 255) * (Shorts(x) >> 8);
#endif
}

INLINE Ints join_twos(Shorts twos) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(twos), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(twos), _mm256_set1_epi16(1)));
#else
  return (Ints(Words(twos) << 16) >> 16) + (Ints(twos) >> 16);
#endif
}

// Sums the products of one activation group, exactly, so every method agrees. Without VNNI, nibbles fit 16 bits.
template <bool VNNI, bool NIBBLES>
struct ByteSum {
  Ints sum{};

  INLINE void add(Words levels, Words x) {
    if constexpr (VNNI) {
#if defined(__AVX512F__)
      asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(levels), "v"(x));  // so that one library serves with and without
#endif
    } else {
      sum = NIBBLES ? Ints(Shorts(sum) + dot_twos(levels, x)) : sum + join_twos(dot_twos(levels, x));
#if defined(__AVX2__)
      asm("" : "+v"(sum));  // or GCC regroups the additions, and holds every product on the stack
#endif
    }
  }
  INLINE Floats total() const { return __builtin_convertvector(NIBBLES && !VNNI ? join_twos(Shorts(sum)) : sum, Floats); }
};

// Each byte must be below 16.
INLINE Words fp4_levels(Words codes) {
  alignas(16) static constexpr uint8_t LEVELS[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#if defined(__AVX512F__)
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(LEVELS)), __m512i(codes)));
#elif defined(__AVX2__)
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(LEVELS)), __m256i(codes)));
#else
  uint8_t bytes[sizeof codes];
  std::memcpy(bytes, &codes, sizeof codes);
  for (uint8_t& byte : bytes) byte = LEVELS[byte];
  return read<Words>(bytes);
#endif
}

INLINE Floats magnitude(Floats x) { return Floats(Words(x) & 0x7fffffff); }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
INLINE Floats rounded(Floats x) { return (x + 0x1.8p23f) - 0x1.8p23f; }
INLINE Ints as_ints(Floats x) { return __builtin_convertvector(x, Ints); }

INLINE Ints to_fp8(Floats x) {
  const Floats size = smaller(magnitude(x), splat(FP8_MOST));
  const Ints bits = Ints(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  return (size < 0x1p-6f ? as_ints(rounded(size * 512)) : normal) | Ints(Words(x) >> 31 << 7);
}

// Converts the nth byte of each word. An fp8 comes out divided by FP8_GAIN, and needs `SubnormalInputs`.
constexpr float FP8_GAIN = 0x1p120f;
INLINE Floats from_fp8(Words w, int nth) { return Floats(Words(Ints(w << (24 - 8 * nth)) >> 4) & 0x87f00000); }
INLINE Floats from_int8(Words w, int nth) { return __builtin_convertvector(Ints(w << (24 - 8 * nth)) >> 24, Floats); }

// Stores `value(0)` to `value(3)` as the right operand of a `Tile<T>`, whose words are `stride` apart.
template <class T>
INLINE void store_four(Word* to, int stride, auto value) {
  UNROLL for (int w = 0; w < 4 / PER_WORD<T>; ++w) {
    Words words = Words(value(w * PER_WORD<T>));
    if constexpr (PER_WORD<T> == 2) words = (words + 0x8000) >> 16 | ((Words(value(2 * w + 1)) + 0x8000) & 0xffff0000);
    std::memcpy(to + w * stride, &words, sizeof words);
  }
}

// Stores the low byte of `code(i)` for each vector of `count` numbers.
INLINE void store_bytes(uint8_t* to, int count, auto code) {
  constexpr int RUN = 16;
  for (int first = 0; first < count; first += RUN) {
    int32_t codes[RUN];
    UNROLL for (int i = 0; i < RUN; i += LANES) {
      const Ints own = code(first + i);
      std::memcpy(codes + i, &own, sizeof own);
    }
    for (int i = 0; i < RUN; ++i) to[first + i] = uint8_t(codes[i]);
  }
}

// Returns the largest magnitude, which is at least TINY; or NaN if any number is not finite.
template <class In>
INLINE float largest(const In* x, int count) {
  Floats top = splat(TINY), flaws{};
  for (int i = 0; i < count; i += LANES) top = larger(top, magnitude(load(x + i))), flaws += load(x + i) * 0.f;
  return lane_max(top) + lane_sum(flaws);
}
