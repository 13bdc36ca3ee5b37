// Page summaries for sparse attention. `PageSelector` in kernels/interface/page_selector.py describes their format.
#pragma once
#include <numeric>

#include "attention/cache.h"

constexpr int FIRST_PAGES = 1, LATEST_PAGES = 4, SIGN_BITS = 128, HEADER = 16, MAX_WINDOW = 8;

struct PageSelector {
  enum Picks { ALL, LOUDEST, CALIBRATED, SIGNS };
  enum Vote { BEST, STANDARD, MASS };
  int picks, vote, merged, channels, every, lag, window, kv, size;
  Array<uint8_t> summaries;  // a row for each KV head and page
  Array<const float> planes;
  Array<const int32_t> calibrated;

  explicit PageSelector(Arguments& arg)
      : picks(arg()), vote(arg()), merged(arg()), channels(arg()), every(arg()), lag(arg()), window(arg()), kv(arg()),
        size(arg()),
        summaries(arg().operator Array<uint8_t>()),
        planes(arg().operator Array<const float>()),
        calibrated(arg().operator Array<const int32_t>()) {}

  int units() const { return PAGE / merged; }
  int codes_start() const { return HEADER + (picks == LOUDEST ? ceil_div(channels, HEADER) * HEADER : 0); }
  uint8_t* of(int page, int head) const { return summaries.row(int64_t(head) * (summaries.capacity / kv) + page); }
};

template <class T>
struct Summarize : Op {
  using Op::Op;
  PageSelector selector{arg};
  Cache<T> cache{arg(), selector.size, arg()};
  Array<const int32_t> roll = arg();

  int plan(int, int) override { return roll[0]; }

  void run(int, int task) override {
    alignas(64) float keys[2 * PAGE * MAX_HEAD];
    for (int head = 0; head < selector.kv; ++head) {
      cache.widen_page(roll[1 + task], head, 0, keys);
      uint8_t* out = selector.of(roll[1 + task], head);
      selector.picks == PageSelector::SIGNS ? hash(keys, out + HEADER) : shrink(keys, head, out);
    }
  }

  void hash(const float* keys, uint8_t* out) const {
    constexpr int VECTORS = PAGE / LANES, ROWS = std::min(8, 16 / VECTORS / 2);
    for (int first = 0; first < SIGN_BITS; first += 32) {
      Ints bits[VECTORS] = {};
      for (int bit = 0; bit < 32; bit += ROWS) {
        Tile<float, ROWS, VECTORS> tile;
        tile.clear();
        for (int c = 0; c < selector.size; ++c)
          tile.step(selector.planes.row(first + bit) + c, selector.planes.stride, [&](int v) { return keys + c * PAGE + v * LANES; });
        for (int r = 0; r < ROWS; ++r)
          for (int v = 0; v < VECTORS; ++v) bits[v] |= (tile.sums[r][v] > 0) & int32_t(1u << (bit + r));
      }
      for (int token = 0; token < PAGE; ++token) {
        const int32_t word = bits[token / LANES][token % LANES];
        std::memcpy(out + (token * SIGN_BITS + first) / 8, &word, sizeof word);
      }
    }
  }

  void shrink(const float* keys, int head, uint8_t* out) const {
    int picked[MAX_HEAD];
    std::iota(picked, picked + selector.size, 0);
    if (selector.picks == PageSelector::CALIBRATED) std::copy_n(selector.calibrated.row(head), selector.channels, picked);
    if (selector.picks == PageSelector::LOUDEST) {
      float loudness[MAX_HEAD];
      for (int c = 0; c < selector.size; ++c) {
        const float sum = std::accumulate(keys + c * PAGE, keys + (c + 1) * PAGE, 0.f, [](float a, float b) { return a + std::abs(b); });
        loudness[c] = sum == sum ? sum : INFINITY;
      }
      std::nth_element(picked, picked + selector.channels, picked + selector.size,
                       [&](int a, int b) { return loudness[a] != loudness[b] ? loudness[a] > loudness[b] : a < b; });
      std::sort(picked, picked + selector.channels);
      std::copy_n(picked, selector.channels, out + HEADER);
    }
    alignas(64) float units[PAGE * MAX_HEAD];
    const int count = selector.channels * selector.units(), padded = ceil_div(count, HEADER) * HEADER;
    for (int c = 0, i = 0; c < selector.channels; ++c)
      for (const float* from = keys + picked[c] * PAGE; i < (c + 1) * selector.units(); from += selector.merged)
        units[i++] = std::accumulate(from, from + selector.merged, 0.f) / selector.merged;
    std::fill(units + count, units + padded, 0.f);
    const float peak = largest(units, padded), scale = peak / 127, inverse = 127 / peak;
    std::memcpy(out, &scale, sizeof scale);
    store_bytes(out + selector.codes_start(), padded, [&](int i) { return as_ints(rounded(load(units + i) * inverse)); });
  }
};
