// Products of integers: activations rounded to int8, and the register tile that multiplies them by levels.
//
// A quantized row is a run of steps (activation groups): each has its bytes, its scale, and minus the sum of its bytes.
// A step's sum of products is exact, and a SIMD lane adds the steps in order, so here too an output's bits depend on
// nothing but its own row.
#pragma once
#include "quantization.h"

constexpr int step_bytes(int step) { return step + 2 * sizeof(float); }

// `order` and `gains` are as in `Matrix` (kernels/interface/dense.py), and may be null.
template <class In>
void round_row(const In* x, int inputs, int step, const int32_t* order, const float* gains, uint8_t* out) {
  with_constant<2>(step / 16, [&](auto halves) {
    constexpr int STEP = 16 * halves, VECTORS = STEP / LANES;
    for (int first = 0; first < inputs; first += STEP, out += step_bytes(STEP)) {
      In gathered[STEP];
      if (order)
        for (int i = 0; i < STEP; ++i) gathered[i] = x[order[first + i]];
      Floats values[VECTORS], top = splat(TINY), sum{};
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        values[v] = load((order ? gathered : x + first) + v * LANES);
        if (gains) values[v] *= load(gains + first + v * LANES);
        top = larger(top, larger(magnitude(values[v]), magnitude(values[v] + swapped(values[v], 1))));
      }
      const float peak = lane_max(top), inverse = 127 / peak;
      UNROLL for (int v = 0; v < VECTORS; ++v) sum += values[v] = rounded(values[v] * inverse);
      store_bytes(out, STEP, [&](int i) { return as_ints(values[i / LANES]); });
      const float ends[] = {peak / 127, -lane_sum(sum)};  // the sum carries any NaN on
      std::memcpy(out + STEP, ends, sizeof ends);
    }
  });
}

// Part of a panel, from one input up to another.
struct CodedChunk {
  const QuantFormat& quant;
  const Word *head, *codes;
  int begin, end;
};

template <int KIND, bool NARROW, int STEP, bool VNNI, int ROWS, int WIDTH>
struct RoundedTile {
  static constexpr bool NIBBLES = KIND != QuantFormat::INT8;
  static constexpr int VECTORS = std::min(tile_vectors(ROWS), WIDTH / LANES), PASSES = WIDTH / (VECTORS * LANES);
  static constexpr int WORDS = STEP / (NIBBLES ? 8 : 4);
  // The cache lines that a pass prefetches in each step: enough for the step's codes and one scale word per output.
  // A line that is left out stalls the tile. The count is a constant because a loop here slows the tall tiles.
  static constexpr int LINES = ceil_div(WIDTH * (4 * WORDS + (NARROW ? 2 : 4)), 64 * PASSES);

  // `sums` is [ROWS][WIDTH]. For each word of the chunk, it fetches `pace` bytes from `ahead` on.
  __attribute__((noinline)) static void run(const uint8_t* const* left, const CodedChunk& chunk, float* sums,
                                            const char* ahead, int64_t pace) {
    QuantFormat quant = chunk.quant;
    quant.kind = KIND, quant.narrow = NARROW;  // as they are, but now known to the compiler
    const Word* head = chunk.head;
    const int64_t end = chunk.end / STEP * step_bytes(STEP);
    const int64_t step_pace = ceil_div(pace * WORDS, PASSES);
    if (!chunk.begin) std::fill_n(sums, ROWS * WIDTH, 0.f);
    const uint8_t* a[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) a[r] = left[r];
    for (int column = 0; column < WIDTH; column += VECTORS * LANES) {
      const Word* b = chunk.codes + column;
      int group = chunk.begin / quant.group, left_in_group = (quant.group - chunk.begin % quant.group) / STEP;
      for (int64_t at = chunk.begin / STEP * step_bytes(STEP); at < end; at += step_bytes(STEP), ahead += step_pace) {
        ByteSum<VNNI, NIBBLES> dots[ROWS][VECTORS];
        UNROLL for (int w = 0; w < WORDS; ++w, b += WIDTH) {
          for (int line = part_start(LINES, WORDS, w); line < part_start(LINES, WORDS, w + 1); ++line)
            prefetch(ahead + 64 * line);
          UNROLL for (int half = 0; half <= NIBBLES; ++half) {
            Words levels[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; ++v) levels[v] = unpack(read<Words>(b + v * LANES), half);
            UNROLL for (int r = 0; r < ROWS; ++r) {
              const Words x = read<Word>(a[r] + at + 4 * ((w << NIBBLES) + half)) + Words{};
              UNROLL for (int v = 0; v < VECTORS; ++v) dots[r][v].add(levels[v], x);
            }
          }
        }
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          const QuantFormat::Scale own = quant.scale_of(head + column + v * LANES, WIDTH, group);
          UNROLL for (int r = 0; r < ROWS; ++r) {
            const Floats scale = splat(read<float>(a[r] + at + STEP)), debt = splat(read<float>(a[r] + at + STEP + 4));
            float* to = sums + r * WIDTH + column + v * LANES;
            store(to, fma(fma(own.zero, debt, dots[r][v].total()), own.scale * scale, load(to)));
          }
        }
        if (!--left_in_group) ++group, left_in_group = quant.group / STEP;
      }
    }
  }

  static INLINE Words unpack(Words codes, int half) {
    if constexpr (!NIBBLES) return codes;
    codes = codes >> 4 * half & 0x0f0f0f0f;
    return KIND == QuantFormat::FP4 ? fp4_levels(codes) : codes;
  }
};

constexpr int ROUNDED_ROWS = TILE_ROWS;

template <int WIDTH>
void run_rounded(int rows, const uint8_t* const* left, const CodedChunk& chunk, float* sums, const char* ahead, int pace) {
  static const bool vnni = has_vnni();
  // The cases are int8, int4, narrow int4, and fp4, which is always narrow.
  with_constant<4>(chunk.quant.kind + chunk.quant.narrow, [&](auto nth) {
    with_constant<2>(chunk.quant.step() / 16, [&](auto halves) {
      with_constant<LANES == 16 ? 2 : 1>(1 + vnni, [&](auto ways) {
        with_constant<ROUNDED_ROWS>(rows, [&](auto height) {
          constexpr bool NARROW = nth() > 2;
          using Kernel = RoundedTile<nth() - NARROW, NARROW, 16 * halves(), ways() == 2, height(), WIDTH>;
          Kernel::run(left, chunk, sums, ahead, pace);
        });
      });
    });
  });
}
