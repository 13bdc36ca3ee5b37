// DeepSeek's indexer, which selects the keys that each token attends to.
//
// A page is [words along the key][16 tokens], the right operand of a `Tile`.
#pragma once
#include <numeric>
#include <vector>

#include "attention/cache.h"

// Writes one token's scores of a page of keys. NaN counts as the best, so that the order is total and the fault shows.
template <class T>
void score_index_keys(const Act<T>* queries, const float* weights, int heads, int size, const Word* page, float* out) {
  constexpr int P = PER_WORD<T>, VECTORS = PAGE / LANES, HEADS = ACCUMULATORS / VECTORS;
  Floats totals[VECTORS] = {};
  for (int head = 0; head < heads; head += HEADS)
    with_constant<HEADS>(heads - head, [&](auto height) {
      Tile<T, height, VECTORS> tile;
      tile.clear();
      for (int w = 0; w < size / P; ++w)
        tile.step(queries + head * size + w * P, size, [&](int v) { return page + w * PAGE + v * LANES; });
      for (int h = 0; h < height; ++h) UNROLL for (int v = 0; v < VECTORS; ++v)
        totals[v] = fma(larger(Floats{}, tile.sums[h][v]), splat(weights[head + h]), totals[v]);
    });
  UNROLL for (int v = 0; v < VECTORS; ++v) store(out + v * LANES, totals[v] == totals[v] ? totals[v] : splat(INFINITY));
}

// Returns the `top` best of `count` candidates in ascending order. The earlier wins a tie. `score(first, out)` scores
// PAGE of them. The result lasts until this thread's next call.
const std::vector<int>& best_candidates(int count, int top, auto score) {
  static thread_local std::vector<float> scores;
  static thread_local std::vector<int> order;
  order.resize(count);
  std::iota(order.begin(), order.end(), 0);
  if (top < count) {
    scores.resize(count + PAGE);
    for (int first = 0; first < count; first += PAGE) score(first, &scores[first]);
    auto better = [own = scores.data()](int a, int b) { return own[a] != own[b] ? own[a] > own[b] : a < b; };
    std::nth_element(order.begin(), order.begin() + top, order.end(), better);
    order.resize(top);
    std::sort(order.begin(), order.end());
  }
  return order;
}

template <class T>
struct ChooseKeys : Op {
  using Op::Op;
  Array<const float> queries = arg(), keys = arg(), weights = arg(), rotations = arg();
  Array<const int32_t> positions = arg(), slots = arg(), query_starts = arg(), page_starts = arg(), page_ids = arg();
  Array<T> cache = arg();
  Array<Act<T>> rotated = arg();
  Array<int32_t> chosen = arg();

  static constexpr int P = PER_WORD<T>;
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
    const int sequence = std::upper_bound(query_starts.data, query_starts.data + query_starts.rows(), r) - query_starts.data - 1;
    const int32_t* table = &page_ids[page_starts[sequence]];
    auto score = [&](int first, float* out) {
      const Word* page = reinterpret_cast<const Word*>(cache.row(table[first / PAGE]));
      score_index_keys<T>(rotated.row(r), weights.row(r), weights.cols, size, page, out);
    };
    int32_t* to = chosen.row(r);
    for (const int best : best_candidates(positions[r] + 1, chosen.cols, score)) *to++ = table[best / PAGE] * PAGE + best % PAGE;
    std::fill(to, chosen.row(r) + chosen.cols, -1);
  }
};
