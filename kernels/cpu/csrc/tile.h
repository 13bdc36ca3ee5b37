// The register tile behind every matrix product: weights, keys and values all pass through it.
//
// The right operand is stored in 32-bit words, each holding one float32 or two bfloat16 that are
// neighbours along the summed dimension. A lane owns one output and adds its products in order, so
// an output's bits depend on neither the tile's shape nor its other rows.
#pragma once
#include <type_traits>

#include "simd.h"

using Word = uint32_t;

template <class T>
constexpr int PER_WORD = sizeof(Word) / sizeof(T);

// The left operand's type: bfloat16 only where the CPU multiplies it directly.
template <class T>
using Act = std::conditional_t<HAS_BF16_DOT, T, float>;

constexpr int TILE_ROWS = ACCUMULATORS / 2;

// Few rows get more vectors, to keep enough independent sums in flight.
constexpr int tile_vectors(int rows) { return 4 * rows <= ACCUMULATORS ? 4 : 2; }

template <class T, int ROWS, int VECTORS>
struct Tile {
  Floats sums[ROWS][VECTORS];

  INLINE void clear() { each([&](int r, int v) { sums[r][v] = Floats{}; }); }
  INLINE void load_from(const float* from, int64_t stride) {
    each([&](int r, int v) { sums[r][v] = load(from + r * stride + v * LANES); });
  }
  INLINE void store_to(float* to, int64_t stride) {
    each([&](int r, int v) { store(to + r * stride + v * LANES, sums[r][v]); });
  }

  INLINE void step(const Act<T>* left, int64_t stride, auto right) {
    step([&](int r) { return left + r * stride; }, right);
  }

  // Advances one word along the summed dimension. `left(r)` is the address of row r's word, and `right(v)`
  // that of the v-th vector.
  INLINE void step(auto left, auto right) {
    Words b[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) b[v] = read<Words>(right(v));
    if constexpr (std::is_same_v<T, float>) {
      each([&](int r, int v) { accumulate(sums[r][v], splat(left(r)[0]), Floats(b[v])); });
    } else if constexpr (HAS_BF16_DOT) {
      each([&](int r, int v) { sums[r][v] = dot_pairs(read<Word>(left(r)) + Words{}, b[v], sums[r][v]); });
    } else {
      each([&](int r, int v) { accumulate(sums[r][v], splat(left(r)[0]), Floats(b[v] << 16)); });
      asm volatile("" ::: "memory");  // read the words again: holding them would spill a sum on AVX2
      UNROLL for (int v = 0; v < VECTORS; ++v) b[v] = read<Words>(right(v)) & 0xffff0000;
      each([&](int r, int v) { accumulate(sums[r][v], splat(left(r)[1]), Floats(b[v])); });
    }
  }

 private:
  static INLINE void each(auto visit) {
    UNROLL for (int r = 0; r < ROWS; ++r) UNROLL for (int v = 0; v < VECTORS; ++v) visit(r, v);
  }
};

// Calls `body` with `count`, from 1 to MOST, as a compile-time constant.
template <int MOST>
INLINE void with_constant(int count, auto body) {
  if constexpr (MOST > 1)
    if (count < MOST) return with_constant<MOST - 1>(count, body);
  body(std::integral_constant<int, MOST>{});
}

// Returns where part `i` begins when `count` things are cut into `parts` nearly equal parts.
constexpr int part_start(int count, int parts, int i) { return count * i / parts; }
