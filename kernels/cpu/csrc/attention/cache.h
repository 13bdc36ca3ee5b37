// The KV cache's layout, and the operation that fills it.
//
// A page holds 16 tokens. For each KV head it has the keys as [words along the head][16 tokens],
// then the values as [words along the tokens][head]: each is the right operand of a `Tile`.
//
// A quantized page has the same layout with four bytes in a word, after a float32 scale for each key and each value.
#pragma once
#include "quantization.h"
#include "norm.h"

constexpr int PAGE = 16, MAX_HEAD = 512;

// Writes the codes of one key, value or latent, and returns its scale.
inline float quantize_kv(int kind, const float* x, int size, uint8_t* codes) {
  const float most = kind == QuantFormat::FP8 ? FP8_MOST : 127, peak = largest(x, size), inverse = most / peak;
  store_bytes(codes, size, [&](int i) {
    return kind == QuantFormat::FP8 ? to_fp8(load(x + i) * inverse) : as_ints(rounded(load(x + i) * inverse));
  });
  return peak / most;
}

template <class T>
struct Cache {
  Array<T> pages;
  int head_size, kind = QuantFormat::PLAIN;

  int head_stride() const { return kind ? 2 * PAGE * (4 + head_size) / sizeof(T) : 2 * PAGE * head_size; }
  int heads() const { return pages.cols / head_stride(); }
  T* keys(int page, int head) const { return pages.row(page) + head * 2 * PAGE * head_size; }
  T* values(int page, int head) const { return keys(page, head) + PAGE * head_size; }

  float* scales(int page, int head) const { return reinterpret_cast<float*>(pages.row(page) + head * head_stride()); }
  Word* codes(int page, int head) const { return reinterpret_cast<Word*>(scales(page, head) + 2 * PAGE); }

  void encode(int page, int head, int token, const float* key, const float* value) const {
    uint8_t bytes[MAX_HEAD];
    scales(page, head)[token] = quantize_kv(kind, key, head_size, bytes);
    for (int i = 0; i < head_size; i += 4) codes(page, head)[i / 4 * PAGE + token] = read<Word>(bytes + i);
    scales(page, head)[PAGE + token] = quantize_kv(kind, value, head_size, bytes);
    uint8_t* to = reinterpret_cast<uint8_t*>(codes(page, head) + (PAGE / 4 + token / 4) * head_size) + token % 4;
    for (int i = 0; i < head_size; ++i) to[4 * i] = bytes[i];
  }

  // Reads one head of a page as float32: keys [head][16 tokens], then at least the first `tokens` values [token][head].
  void widen_page(int page, int head, int tokens, float* to) const {
    if (kind) {
      const SubnormalInputs mode;
      const auto own = kind == QuantFormat::FP8 ? &Cache::expand<float, true> : &Cache::expand<float, false>;
      return (this->*own)(page, head, tokens, reinterpret_cast<Word*>(to), scales(page, head));
    }
    if constexpr (std::is_same_v<T, float>) std::copy_n(keys(page, head), (PAGE + tokens) * head_size, to);
    else {
      auto apart = [&](const T* from, int words, int width) {
        for (int w = 0; w < words; ++w, to += 2 * width)
          for (int i = 0; i < width; i += LANES) {
            const Words both = read<Words>(from + 2 * (w * width + i));
            store(to + i, Floats(both << 16)), store(to + width + i, Floats(both & 0xffff0000));
          }
      };
      apart(keys(page, head), head_size / 2, PAGE), apart(values(page, head), ceil_div(tokens, 2), head_size);
    }
  }

  // Dequantizes one head of a page, while prefetching `ahead`. Values after the first `tokens` become zero.
  template <class Out, bool FP8>
  __attribute__((noinline)) void expand(int page, int head, int tokens, Word* to, const float* ahead) const {
    constexpr int ROWS = 4 / PER_WORD<Out>;
    const float* own = scales(page, head);
    const Word* from = codes(page, head);
    auto level = [](Words codes, int nth) { return FP8 ? from_fp8(codes, nth) : from_int8(codes, nth); };
    prefetch(ahead), prefetch(ahead + PAGE), ahead += 2 * PAGE;
    Floats gains[PAGE / LANES];
    UNROLL for (int v = 0; v < PAGE / LANES; ++v) gains[v] = load(own + v * LANES) * (FP8 ? FP8_GAIN : 1);
    for (int w = 0; w < head_size / 4; ++w, from += PAGE, to += ROWS * PAGE, ahead += PAGE) {
      prefetch(ahead);
      UNROLL for (int v = 0; v < PAGE / LANES; ++v)
        store_four<Out>(to + v * LANES, PAGE, [&, codes = read<Words>(from + v * LANES)](int nth) { return level(codes, nth) * gains[v]; });
    }
    for (int token = 0; token < tokens; token += 4, from += head_size, to += ROWS * head_size) {
      float each[4];
      UNROLL for (int nth = 0; nth < 4; ++nth) each[nth] = token + nth < tokens ? own[PAGE + token + nth] * (FP8 ? FP8_GAIN : 1) : 0;
      for (int i = 0; i < head_size; i += LANES, ahead += LANES) {
        prefetch(ahead);
        store_four<Out>(to + i, head_size, [&, codes = read<Words>(from + i)](int nth) { return level(codes, nth) * each[nth]; });
      }
    }
  }
};

// Applies RoPE. `angles` is cosines, then sines; element i is paired with element i + size / 2.
template <class Out>
INLINE void turn(const float* x, const float* angles, int size, Out* out) {
  const int half = size / 2;
  alignas(64) float rotated[MAX_HEAD];
  for (int i = 0; i < half; ++i) {
    rotated[i] = x[i] * angles[i] - x[half + i] * angles[half + i];
    rotated[half + i] = x[half + i] * angles[i] + x[i] * angles[half + i];
  }
  for (int i = 0; i < size; i += LANES) store(out + i, load(rotated + i));
}

// Splits the fused projection, normalises its heads, rotates queries and keys, and stores keys and values.
template <class T>
struct RopeStore : RowOp {
  using RowOp::RowOp;
  Array<const float> qkv = arg();
  Array<const int32_t> positions = arg(), slots = arg();
  Array<const float> rotations = arg(), q_norm = arg(), k_norm = arg(), v_norm = arg();
  float eps = arg();
  Cache<T> cache{arg(), rotations.cols, arg()};
  Array<Act<T>> queries = arg();

  int rows() const override { return qkv.rows(); }

  void run_row(int r) override {
    constexpr int P = PER_WORD<T>;
    const int size = cache.head_size, heads = cache.heads();
    const float* angles = rotations.row(positions[r]);
    for (int i = 0; i < queries.cols; i += size) rotate(qkv.row(r) + i, q_norm.data, angles, queries.row(r) + i);
    if (!slots.data || slots[r] < 0) return;  // without slots, `qkv` has only queries

    const int page = slots[r] / PAGE, token = slots[r] % PAGE;
    // Attention reads whole words. The other half of a value's word gets weight zero, which would
    // not cancel a NaN left by the page's last owner. A number is kept: it may belong to a Blend document.
    const bool clear_next = token % P < P - 1 && (r + 1 == rows() || slots[r + 1] != slots[r] + 1);
    for (int head = 0; head < heads; ++head) {
      const float *key = qkv.row(r) + queries.cols + head * size, *value = key + heads * size;
      alignas(64) float normed_value[MAX_HEAD];
      if (v_norm.data) {
        rms_norm(value, v_norm.data, size, eps, normed_value);
        value = normed_value;
      }
      if (cache.kind) {
        alignas(64) float rotated[MAX_HEAD];
        rotate(key, k_norm.data, angles, rotated);
        cache.encode(page, head, token, rotated, value);
        continue;
      }
      alignas(64) T rounded[MAX_HEAD];
      rotate(key, k_norm.data, angles, rounded);
      T* to = cache.keys(page, head) + token * P;
      for (int i = 0; i < size; i += P) std::memcpy(to + i * PAGE, rounded + i, sizeof(Word));

      for (int i = 0; i < size; i += LANES) store(rounded + i, load(value + i));
      to = cache.values(page, head) + token / P * P * size + token % P;
      for (int i = 0; i < size; ++i) to[i * P] = rounded[i];
      if (clear_next)
        for (int i = 0; i < size; ++i)
          if (!std::isfinite(widen(to[i * P + 1]))) to[i * P + 1] = T{};
    }
  }

  template <class Out>
  INLINE void rotate(const float* x, const float* norm, const float* angles, Out* out) const {
    alignas(64) float normed[MAX_HEAD];
    if (norm) rms_norm(x, norm, cache.head_size, eps, normed), x = normed;
    turn(x, angles, cache.head_size, out);
  }
};
