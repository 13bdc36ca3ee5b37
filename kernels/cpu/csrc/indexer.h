// DeepSeek's indexer, which selects the keys that each token attends to.
//
// A page is [words along the key][16 tokens], the right operand of a `Tile`.
#pragma once
#include <numeric>
#include <vector>

#include "cache.h"

template <class T>
struct ChooseKeys : Op {
  using Op::Op;
  Array<const float> queries = arg(), keys = arg(), weights = arg(), rotations = arg();
  Array<const int32_t> positions = arg(), slots = arg(), query_starts = arg(), page_starts = arg(), page_ids = arg();
  Array<T> cache = arg();
  Array<Act<T>> rotated = arg();
  Array<int32_t> chosen = arg();

  static constexpr int P = PER_WORD<T>, VECTORS = PAGE / LANES, HEADS = ACCUMULATORS / VECTORS;
  const int size = keys.cols;

  int stages() const override { return 2; }
  int plan(int, int) override { return queries.rows(); }
  void run(int stage, int r) override { stage ? choose(r) : store_row(r); }

  template <class Out>
  INLINE void rotate(const float* x, int r, Out* out) const {
    turn(x, rotations.row(positions[r]), rotations.cols, out);
    for (int i = rotations.cols; i < size; i += LANES) store(out + i, load(x + i));
  }

  void store_row(int r) const {
    for (int i = 0; i < queries.cols; i += size) rotate(queries.row(r) + i, r, rotated.row(r) + i);
    if (slots[r] < 0) return;
    alignas(64) T key[MAX_HEAD];
    rotate(keys.row(r), r, key);
    T* to = cache.row(slots[r] / PAGE) + slots[r] % PAGE * P;
    for (int i = 0; i < size; i += P) std::memcpy(to + i * PAGE, key + i, sizeof(Word));
  }

  void choose(int r) const {
    static thread_local std::vector<float> scores;
    static thread_local std::vector<int> order;
    const int sequence = std::upper_bound(query_starts.data, query_starts.data + query_starts.rows(), r) - query_starts.data - 1;
    const int32_t* table = &page_ids[page_starts[sequence]];
    const int count = positions[r] + 1, kept = std::min(count, chosen.cols);
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    if (kept < count) {
      scores.resize(count + PAGE);
      for (int first = 0; first < count; first += PAGE) score(r, table[first / PAGE], &scores[first]);
      auto better = [own = scores.data()](int a, int b) { return own[a] != own[b] ? own[a] > own[b] : a < b; };
      std::nth_element(order.begin(), order.begin() + kept, order.end(), better);
      std::sort(order.begin(), order.begin() + kept);
    }
    for (int i = 0; i < kept; ++i) chosen.row(r)[i] = table[order[i] / PAGE] * PAGE + order[i] % PAGE;
    std::fill(chosen.row(r) + kept, chosen.row(r) + chosen.cols, -1);
  }

  // NaN counts as the best, so that the order is total and the fault shows.
  void score(int r, int page, float* out) const {
    Floats totals[VECTORS] = {};
    const Word* from = reinterpret_cast<const Word*>(cache.row(page));
    for (int head = 0; head < weights.cols; head += HEADS)
      with_constant<HEADS>(weights.cols - head, [&](auto height) {
        Tile<T, height, VECTORS> tile;
        tile.clear();
        for (int w = 0; w < size / P; ++w)
          tile.step(rotated.row(r) + head * size + w * P, size, [&](int v) { return from + w * PAGE + v * LANES; });
        for (int h = 0; h < height; ++h) UNROLL for (int v = 0; v < VECTORS; ++v)
          totals[v] = fma(larger(Floats{}, tile.sums[h][v]), splat(weights.row(r)[head + h]), totals[v]);
      });
    UNROLL for (int v = 0; v < VECTORS; ++v) store(out + v * LANES, totals[v] == totals[v] ? totals[v] : splat(INFINITY));
  }
};
