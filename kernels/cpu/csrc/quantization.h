// Quantized weights, in the formats of kernels/interface/quantization.py, and the operation that quantizes them.
#pragma once
#include "bytes.h"
#include "op.h"

struct QuantFormat {
  enum { PLAIN, INT8, INT4, FP4, FP8 };
  int kind, group, narrow;

  explicit QuantFormat(Arguments& arg) : kind(arg()), group(arg()), narrow(arg()) {}

  bool rounds() const { return kind != PLAIN && kind != FP8; }
  bool nibbles() const { return kind == INT4 || kind == FP4; }
  int step() const { return group % 32 ? 16 : 32; }
  uint32_t zero_mask() const { return narrow ? (kind == INT4 ? 15 : 0) : 255; }
  int head_words(int inputs) const { return ceil_div(inputs / group, 1 + narrow); }

  // Returns the size of a line in numbers of type T, for any kind.
  template <class T>
  int line_size(int inputs) const {
    return kind == PLAIN ? inputs : (head_words(inputs) + inputs / (nibbles() ? 8 : 4)) * PER_WORD<T>;
  }

  struct Scale {
    Floats scale, zero;
  };

  // Reads the scale words of a vector of outputs, whose lines are interleaved with their words `stride` apart.
  INLINE Scale scale_of(const Word* head, int stride, int nth) const {
    Words word = read<Words>(head + (nth >> narrow) * stride);
    if (narrow) word = word >> (nth % 2 * 16) & 0xffff;
    const Floats zero = kind == FP4 ? splat(12) : __builtin_convertvector(Ints(word & zero_mask()), Floats);
    word &= ~zero_mask();
    return {Floats(narrow ? word << 15 : word), zero};
  }

  // Dequantizes one of those interleaved lines.
  __attribute__((noinline)) void decode(const Word* head, int stride, int lane, int inputs, float gain, float* out) const {
    const Word* codes = head + head_words(inputs) * stride + lane;
    for (int first = 0; first < inputs; first += group) {
      const Scale own = scale_of(head, stride, first / group);
      const float scale = own.scale[lane], zero = own.zero[lane];
      for (int i = first; i < first + group; i += 4) {
        Words w = Words{} + (nibbles() ? codes[i / 8 * stride] >> i % 8 & 0x0f0f0f0f : codes[i / 4 * stride]);
        if (kind == FP4) w = fp4_levels(w);
        UNROLL for (int nth = 0; nth < 4; ++nth)
          out[i + nth] = (kind == FP8 ? from_fp8(w, nth)[0] * FP8_GAIN : (w[0] >> 8 * nth & 255) - zero) * scale * gain;
      }
    }
  }
};

// kernels/reference/quantization.py specifies the method. It also runs between two steps, in a weight update.
template <class T>
struct Quantize : RowOp {
  using RowOp::RowOp;
  Array<const T> weight = arg();
  QuantFormat quant{arg};
  Array<uint8_t> lines = arg();

  struct Grid {
    float scale, zero = 0;
  };
  const float top = quant.nibbles() ? 15 : 255;

  int rows() const override { return weight.rows(); }

  void run_row(int r) override {
    const int head = 4 * quant.head_words(weight.cols), size = quant.narrow ? 2 : 4;
    std::fill_n(lines.row(r), head, 0);
    for (int first = 0; first < weight.cols; first += quant.group) {
      const T* w = weight.row(r) + first;
      const bool floats = quant.kind == QuantFormat::FP4 || quant.kind == QuantFormat::FP8;
      const Grid grid = floats ? Grid{storable(largest(w, quant.group) * (1 / (quant.nibbles() ? 12 : FP8_MOST)))} : fit(w);
      const Word word = read<Word>(&grid.scale) >> 15 * quant.narrow | Word(grid.zero);
      std::memcpy(lines.row(r) + first / quant.group * size, &word, size);
      const float inverse = 1 / grid.scale;
      for (int i = 0; i < quant.group; i += 16) {
        uint8_t codes[16];
        store_bytes(codes, 16, [&](int j) { return code(load(w + i + j) * inverse, grid.zero); });
        if (quant.nibbles()) {
          const Word words[] = {read<Word>(codes) | read<Word>(codes + 4) << 4, read<Word>(codes + 8) | read<Word>(codes + 12) << 4};
          std::memcpy(lines.row(r) + head + (first + i) / 2, words, sizeof words);
        } else {
          std::memcpy(lines.row(r) + head + first + i, codes, sizeof codes);
        }
      }
    }
  }

  float storable(float scale) const {
    const Word lost = ((quant.zero_mask() + 1) << 15 * quant.narrow) - 1;
    const Word bits = (read<Word>(&scale) + (lost + 1) / 2) & ~lost;
    return read<float>(&bits);
  }

  INLINE Floats level(Floats x, float zero) const { return smaller(larger(rounded(x) + zero, Floats{}), splat(top)); }

  INLINE Ints code(Floats x, float zero) const {
    if (quant.kind == QuantFormat::FP8) return to_fp8(x);
    if (quant.kind != QuantFormat::FP4) return as_ints(level(x, zero));
    Ints code = (x < 0) & 8;
    for (float border : {0.5f, 1.5f, 2.5f, 3.5f, 5.f, 7.f, 10.f}) code -= magnitude(x) > border;
    return code;
  }

  Grid fit(const T* w) const {
    Floats lows{}, highs{}, flaws{};
    for (int i = 0; i < quant.group; i += LANES)
      lows = larger(lows, -load(w + i)), highs = larger(highs, load(w + i)), flaws += load(w + i) * 0.f;
    if (const float flaw = lane_sum(flaws); flaw != 0) return {NAN};
    const float low = -lane_max(lows), high = lane_max(highs);
    auto covering = [&](float share) {
      const float scale = storable(std::max(high - low, TINY) * (share / top));
      return Grid{scale, level(splat((top - (high + low) * (1 / scale)) / 2), 0)[0]};
    };
    if (!quant.nibbles()) return covering(1);
    Grid best = covering(1);
    float least = INFINITY;
    UNROLL for (float share : {1.04f, 1.f, 0.96f, 0.93f, 0.9f, 0.87f, 0.84f, 0.8f}) {
      const Grid grid = covering(share);
      Floats squares{};
      for (int i = 0; i < quant.group; i += LANES) {
        const Floats miss = (level(load(w + i) * (1 / grid.scale), grid.zero) - grid.zero) * grid.scale - load(w + i);
        squares = fma(miss, miss, squares);
      }
      const float error = lane_sum(squares);
      best = error < least ? grid : best, least = std::min(error, least);
    }
    return best;
  }
};
