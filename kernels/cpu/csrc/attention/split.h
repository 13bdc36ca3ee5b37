// Attention's arithmetic: a few queries against one split of the keys, and the fold that merges splits' results.
//
// Splits begin at fixed absolute positions. Keys outside a query's range get weight zero, which
// changes no sum, so a query's result does not depend on the queries that it is computed with.
#pragma once
#include "attention/cache.h"

constexpr int SPLIT = 256, SPLIT_PAGES = SPLIT / PAGE;

// One query's result over one split, or over several folded together.
struct alignas(64) Partial {
  float max, sum;  // of the scores, in base 2; `sum` is 0 if there was no key
  alignas(64) float out[MAX_HEAD];

  void fold(const Partial& next, int size) {
    if (next.sum == 0) return;
    if (sum == 0) {
      max = next.max, sum = next.sum;
      for (int i = 0; i < size; i += LANES) store(out + i, load(next.out + i));
      return;
    }
    const Floats shrink = exp2(splat(-std::abs(max - next.max))), one = splat(1.f);
    const Floats mine = max < next.max ? shrink : one, theirs = max < next.max ? one : shrink;
    max = std::max(max, next.max);
    sum = sum * mine[0] + next.sum * theirs[0];
    for (int i = 0; i < size; i += LANES) store(out + i, fma(load(out + i), mine, load(next.out + i) * theirs));
  }
};

struct Range {
  int begin, end;
  bool empty() const { return begin >= end; }
};

// One KV head's part of one split of one sequence.
struct SplitPages {
  const int32_t* ids = nullptr;
  int count = 0, head = 0;
};

template <class T, int ROWS>
struct SplitAttention {
  static constexpr int VECTORS = tile_vectors(ROWS), P = PER_WORD<T>;
  static constexpr int STRIDE = SPLIT + 4 * LANES;  // a tile may write past the last key

  const Cache<T>& cache;
  SplitPages pages;
  SplitPages next;  // its keys are fetched while these values are read
  Range keys{SPLIT, 0};  // all that any query sees, widened to whole pages at the front
  alignas(64) float scores[ROWS][STRIDE];
  alignas(64) Act<T> weights[ROWS][STRIDE];

  SplitAttention(const Cache<T>& cache, SplitPages pages, SplitPages next) : cache(cache), pages(pages), next(next) {}

  // `queries` is [ROWS][head]; `ranges` are relative to the split.
  __attribute__((noinline)) void run(const Act<T>* queries, const Range* ranges, float scale, float soft_cap,
                                     Partial* results) {
    for (int r = 0; r < ROWS; ++r) {
      results[r].sum = 0;
      if (!ranges[r].empty()) keys = {std::min(keys.begin, ranges[r].begin), std::max(keys.end, ranges[r].end)};
    }
    if (keys.empty()) return;
    keys.begin -= keys.begin % PAGE;
    score(queries);
    if (soft_cap) squash(scale / soft_cap);
    for (int r = 0; r < ROWS; ++r) soften(r, ranges[r], (soft_cap ? soft_cap : scale) * LOG2E, results[r]);
    int column = 0;
    for (; column + VECTORS * LANES <= cache.head_size; column += VECTORS * LANES) mix<VECTORS>(column, results);
    for (; column < cache.head_size; column += LANES) mix<1>(column, results);
  }

  INLINE void score(const Act<T>* queries) {
    const int64_t size = cache.head_size, words = size / P;
    for (int key = keys.begin; key < keys.end; key += VECTORS * LANES) {
      const Word* from[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) {
        const int first = key + v * LANES < keys.end ? key + v * LANES : key;
        from[v] = reinterpret_cast<const Word*>(cache.keys(pages.ids[first / PAGE], pages.head)) + first % PAGE;
      }
      Tile<T, ROWS, VECTORS> tile;
      tile.clear();
      for (int64_t w = 0; w < words; ++w) {
        UNROLL for (int v = 0; v < VECTORS; v += PAGE / LANES) prefetch(from[v] + (words + w) * PAGE);  // the values
        tile.step(queries + w * P, size, [&](int v) { return from[v] + w * PAGE; });
      }
      tile.store_to(&scores[0][key], STRIDE);
    }
  }

  // Each score becomes tanh(score * gain).
  void squash(float gain) {
    for (auto& row : scores)
      for (int i = keys.begin; i < keys.end; i += LANES) store(row + i, tanh(load(row + i) * gain));
  }

  INLINE void soften(int r, Range range, float scale, Partial& result) {
    float* row = scores[r];
    const int end = ceil_div(keys.end, LANES) * LANES;
    if (range.empty()) return std::fill(&weights[r][keys.begin], &weights[r][end], Act<T>{});
    const Floats hidden = splat(-INFINITY);
    for (int i = keys.begin; i < range.begin; i += LANES)
      store(row + i, lane_numbers() + i < range.begin ? hidden : load(row + i));
    for (int i = range.end / LANES * LANES; i < end; i += LANES)
      store(row + i, lane_numbers() + i >= range.end ? hidden : load(row + i));

    Floats tops = hidden, sums{};
    for (int i = keys.begin; i < end; i += LANES) tops = larger(tops, load(row + i));
    result.max = lane_max(tops) * scale;
    for (int i = keys.begin; i < end; i += LANES) {
      const Floats weight = exp2<std::is_same_v<T, float> ? 6 : 4>(fma(load(row + i), splat(scale), splat(-result.max)));
      sums += weight;
      store(&weights[r][i], weight);
    }
    result.sum = lane_sum(sums);
  }

  template <int WIDTH>
  INLINE void mix(int column, Partial* results) {
    const int64_t size = cache.head_size;
    Tile<T, ROWS, WIDTH> tile;
    tile.clear();
    for (int key = keys.begin; key < keys.end; key += PAGE) {
      const int page = key / PAGE, words = ceil_div(std::min(PAGE, keys.end - key), P);
      const Word* from = reinterpret_cast<const Word*>(cache.values(pages.ids[page], pages.head)) + column;
      const Word* ahead =
          page < next.count ? reinterpret_cast<const Word*>(cache.keys(next.ids[page], next.head)) + column : from;
      for (int w = 0; w < words; ++w, from += size, ahead += size) {
        UNROLL for (int v = 0; v < WIDTH; v += 16 / LANES) prefetch(ahead + v * LANES);
        tile.step(&weights[0][key + w * P], STRIDE, [&](int v) { return from + v * LANES; });
      }
    }
    tile.store_to(results[0].out + column, sizeof(Partial) / sizeof(float));
  }
};
