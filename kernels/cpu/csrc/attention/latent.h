// Latent attention: all the query heads read one key for each token, whose leading channels are also its value.
//
// A page is its tokens' keys as they are, once. So here the queries lie across the lanes, and the keys are the left
// operand of both products. SIMD lanes share no sums, so a query's bits do not depend on the other queries.
//
// In a quantized cache a token has a float32 scale, its rotary key as it is, and then a byte for each latent channel.
#pragma once
#include <vector>

#include "attention/split.h"

constexpr int MAX_LATENT = 576;

// Where the rotary key begins in a quantized token's row, in numbers of type T. See `Heads.quantized_latent_row`.
template <class T>
constexpr int QUANTIZED_ROPE_START = 16 / sizeof(T);

template <class T>
INLINE T* latent_row(const Array<T>& cache, int slot) {
  return cache.row(slot / PAGE) + slot % PAGE * (cache.cols / PAGE);
}

template <class T>
struct LatentStore : RowOp {
  using RowOp::RowOp;
  Array<const float> q = arg(), kv = arg();
  Array<const int32_t> positions = arg(), slots = arg();
  Array<const float> rotations = arg(), norm = arg();
  float eps = arg();
  Array<T> cache = arg();
  int kind = arg();
  Array<Act<T>> plain = arg(), rotated = arg();

  int rows() const override { return q.rows(); }

  void run_row(int r) override {
    const float* angles = rotations.row(positions[r]);
    const int turning = rotations.cols, latent = kv.cols - turning;
    for (int i = 0; i < plain.cols; i += LANES) store(plain.row(r) + i, load(q.row(r) + i));
    for (int i = 0; i < rotated.cols; i += turning) turn(q.row(r) + plain.cols + i, angles, turning, rotated.row(r) + i);
    if (slots[r] < 0) return;
    T* to = latent_row(cache, slots[r]);
    if (kind) {
      alignas(64) float normed[MAX_LATENT];
      rms_norm(kv.row(r), norm.data, latent, eps, normed);
      T* rope = to + QUANTIZED_ROPE_START<T>;
      const float scale = quantize_kv(kind, normed, latent, reinterpret_cast<uint8_t*>(rope + turning));
      std::memcpy(static_cast<void*>(to), &scale, sizeof scale);
      return turn(kv.row(r) + latent, angles, turning, rope);
    }
    rms_norm(kv.row(r), norm.data, latent, eps, to);
    turn(kv.row(r) + latent, angles, turning, to + latent);
  }
};

// The result of some vectors of queries over one split of the keys, or over several merged. Scores are in base 2.
template <int VECTORS>
struct LatentPartial {
  Floats max[VECTORS], sum[VECTORS], out[MAX_LATENT][VECTORS];

  void clear(int latent) {
    UNROLL for (int v = 0; v < VECTORS; ++v) max[v] = splat(-1e30f), sum[v] = Floats{};
    std::memset(out, 0, latent * sizeof out[0]);
  }

  void fold(const LatentPartial& next, int latent) {
    for (int v = 0; v < VECTORS; ++v) {
      const Floats top = larger(max[v], next.max[v]), mine = exp2(max[v] - top), theirs = exp2(next.max[v] - top);
      max[v] = top, sum[v] = fma(sum[v], mine, next.sum[v] * theirs);
      for (int c = 0; c < latent; ++c) out[c][v] = fma(out[c][v], mine, next.out[c][v] * theirs);
    }
  }
};

// The arithmetic of one split, a block of keys at a time.
template <class T, int VECTORS>
struct LatentSplit {
  static constexpr int BLOCK = 64, ROWS = ACCUMULATORS / VECTORS;
  static constexpr int STRIDE = MAX_LATENT + 16;  // an odd number of cache lines

  const Array<const T>& cache;
  const int32_t* table;
  const bool by_slot;  // the table lists each key's slot, in place of pages
  const int kind, latent, size;
  const int row_size = cache.cols / PAGE;
  int end = 0;  // the end of the keys that any query sees
  Ints reach[VECTORS];
  Floats queries[MAX_LATENT][VECTORS];  // scaled
  Floats scores[BLOCK][VECTORS];
  alignas(64) float keys[BLOCK][STRIDE];
  const T* ahead[BLOCK];  // the next block's keys

  LatentSplit(const Array<const T>& cache, const int32_t* table, bool by_slot, int kind, int latent, int size)
      : cache(cache), table(table), by_slot(by_slot), kind(kind), latent(latent), size(size) {}

  void run(int split, LatentPartial<VECTORS>& result) {
    result.clear(latent);
    for (int first = split * SPLIT; first < std::min(end, (split + 1) * SPLIT); first += BLOCK) {
      const int count = std::min(BLOCK, end - first);
      for (int k = 0; k < count; ++k) ahead[k] = key(std::min(first + BLOCK + k, end - 1));
      in_tiles(count, [&](int k, auto height) {
        for (int row = k; row < k + height; ++row) widen_key(key(first + row), keys[row]);
        score<height>(k);
      });
      Floats shrink[VECTORS];
      for (int v = 0; v < VECTORS; ++v) shrink[v] = soften(v, first, count, result.max[v], result.sum[v]);
      in_tiles(latent, [&](int c, auto height) { mix<height>(c, count, shrink, result); });
    }
  }

 private:
  const T* key(int nth) const {
    const int slot = by_slot ? table[nth] : table[nth / PAGE] * PAGE + nth % PAGE;
    return latent_row(cache, slot);
  }

  INLINE void widen_key(const T* from, float* to) const {
    if (kind) return kind == QuantFormat::FP8 ? dequantize_key<true>(from, to) : dequantize_key<false>(from, to);
    for (int c = 0, stop = size; c < stop; c += LANES) store(to + c, load(from + c));
  }

  template <bool FP8>
  __attribute__((noinline)) void dequantize_key(const T* from, float* to) const {
    const SubnormalInputs mode;
    const T* rope = from + QUANTIZED_ROPE_START<T>;
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(rope + size - latent);
    const float gain = read<float>(from) * (FP8 ? FP8_GAIN : 1);
    for (int c = 0, stop = latent; c < stop; c += LANES) {
      Words words;
      UNROLL for (int lane = 0; lane < LANES; ++lane) words[lane] = codes[c + lane];
      store(to + c, (FP8 ? from_fp8(words, 0) : from_int8(words, 0)) * gain);
    }
    for (int c = 0; c < size - latent; c += LANES) store(to + latent + c, load(rope + c));
  }

  static INLINE void in_tiles(int count, auto visit) {
    for (int t = 0, tiles = ceil_div(count, ROWS); t < tiles; ++t) {
      const int first = part_start(count, tiles, t);
      with_constant<ROWS>(part_start(count, tiles, t + 1) - first, [&](auto height) { visit(first, height); });
    }
  }

  template <int HEIGHT>
  __attribute__((noinline)) void score(int first) {
    Tile<float, HEIGHT, VECTORS> tile;
    tile.clear();
    const Floats* right = queries[0];
    for (const float *left = keys[first], *stop = left + size; left != stop; ++left, right += VECTORS)
      tile.step(left, STRIDE, [&](int v) { return right + v; });
    tile.store_to(reinterpret_cast<float*>(scores[first]), VECTORS * LANES);
  }

  // Converts scores to weights, and returns the factor that rescales all earlier results.
  INLINE Floats soften(int v, int first, int count, Floats& max, Floats& sum) {
    const Floats before = max;
    for (int k = 0; k < count; ++k)
      max = larger(max, scores[k][v] = reach[v] < first + k ? splat(-INFINITY) : scores[k][v]);
    const Floats shrink = exp2(before - max);
    sum *= shrink;
    for (int k = 0; k < count; ++k) sum += scores[k][v] = exp2(scores[k][v] - max);
    return shrink;
  }

  // This also prefetches its share of the next block.
  template <int HEIGHT>
  __attribute__((noinline)) void mix(int channel, int count, const Floats* shrink, LatentPartial<VECTORS>& result) {
    const int share = channel * row_size / latent;
    Tile<float, HEIGHT, VECTORS> tile;
    UNROLL for (int r = 0; r < HEIGHT; ++r)
      UNROLL for (int v = 0; v < VECTORS; ++v) tile.sums[r][v] = result.out[channel + r][v] * shrink[v];
    const float* left = keys[0] + channel;
    for (int k = 0; k < count; ++k, left += STRIDE) {
      prefetch(ahead[k] + share);
      tile.step(left, 1, [&](int v) { return &scores[k][v]; });
    }
    tile.store_to(reinterpret_cast<float*>(result.out[channel]), VECTORS * LANES);
  }
};

// A query is numbered row * heads + head. A bundle is up to two vectors of one sequence's queries.
template <class T>
struct LatentAttention : Op {
  using Op::Op;
  Array<const Act<T>> queries = arg(), rotated = arg();
  Array<const int32_t> positions = arg(), query_starts = arg(), page_starts = arg(), page_ids = arg();
  Array<const int32_t> chosen = arg();  // if given, the slots of the keys that the indexer selected for each row
  Array<const T> cache = arg();
  int kind = arg(), heads = arg();
  float scale = arg();
  Array<Act<T>> out = arg();

  static constexpr size_t MAX_PARTIALS = (64 << 20) / sizeof(LatentPartial<2>);
  const int latent = queries.cols / heads, turning = rotated.cols / heads;

  struct Task {
    const int32_t* table;
    Range queries, splits;
    int partial;  // where its result goes in `partials`; -1 if it has all the splits and finishes its queries
  };
  std::vector<Task> tasks, folds;
  // Kept by the thread that plans, for all the layers: only one runs at a time.
  static inline thread_local std::vector<LatentPartial<2>> room;
  std::vector<LatentPartial<2>>* partials = nullptr;

  int stages() const override { return 2; }

  int last_key(int r) const { return chosen.data ? std::min(positions[r], chosen.cols - 1) : positions[r]; }

  int plan(int stage, int threads) override {
    if (stage == 1) return folds.size();
    std::vector<Task> bundles;
    auto add = [&](const int32_t* table, int first_row, int end_row) {
      for (int first = first_row * heads, stop = end_row * heads; first < stop; first += 2 * LANES) {
        const Range own{first, std::min(first + 2 * LANES, stop)};
        bundles.push_back({table, own, {0, last_key((own.end - 1) / heads) / SPLIT + 1}, -1});
      }
    };
    if (chosen.data)
      for (int r = 0; r < queries.rows(); ++r) add(chosen.row(r), r, r + 1);
    else
      for (int s = 0; s + 1 < query_starts.rows(); ++s) add(&page_ids[page_starts[s]], query_starts[s], query_starts[s + 1]);

    // If there are too few bundles for the threads, each split is a task and a second stage merges the results.
    const bool spread = threads > 1 && int(bundles.size()) < 4 * threads;
    size_t used = 0;
    tasks.clear(), folds.clear();
    for (const Task& bundle : bundles) {
      if (!spread || bundle.splits.end == 1 || used + bundle.splits.end > MAX_PARTIALS) {
        tasks.push_back(bundle);
        continue;
      }
      folds.push_back({bundle.table, bundle.queries, bundle.splits, int(used)});
      for (int s = 0; s < bundle.splits.end; ++s) tasks.push_back({bundle.table, bundle.queries, {s, s + 1}, int(used++)});
    }
    partials = &room;
    if (room.size() < used) room.resize(used);
    return tasks.size();
  }

  void run(int stage, int index) override {
    const Task& task = (stage ? folds : tasks)[index];
    with_constant<2>(ceil_div(task.queries.end - task.queries.begin, LANES),
                     [&](auto vectors) { stage ? fold<vectors>(task) : attend<vectors>(task); });
  }

  template <int VECTORS>
  LatentPartial<VECTORS>& partial(int index) const {
    return reinterpret_cast<LatentPartial<VECTORS>&>((*partials)[index]);
  }

  template <int VECTORS>
  void attend(const Task& task) const {
    LatentSplit<T, VECTORS> split(cache, task.table, chosen.data, kind, latent, latent + turning);
    split.end = last_key((task.queries.end - 1) / heads) + 1;
    for (int lane = 0; lane < VECTORS * LANES; ++lane) {  // spare lanes repeat the last query
      const int query = std::min(task.queries.begin + lane, task.queries.end - 1), r = query / heads, h = query % heads;
      auto put = [&](const Act<T>* from, int count, int channel) {
        float* to = reinterpret_cast<float*>(split.queries[channel]) + lane;
        for (int c = 0; c < count; ++c) to[c * VECTORS * LANES] = widen(from[c]) * (scale * LOG2E);
      };
      put(queries.row(r) + h * latent, latent, 0), put(rotated.row(r) + h * turning, turning, latent);
      split.reach[lane / LANES][lane % LANES] = last_key(r);
    }
    if (task.partial >= 0) return split.run(task.splits.begin, partial<VECTORS>(task.partial));
    LatentPartial<VECTORS> total, next;
    split.run(0, total);
    for (int s = 1; s < task.splits.end; ++s) split.run(s, next), total.fold(next, latent);
    finish(task, total);
  }

  template <int VECTORS>
  void fold(const Task& task) const {
    LatentPartial<VECTORS>& total = partial<VECTORS>(task.partial);
    for (int s = 1; s < task.splits.end; ++s) total.fold(partial<VECTORS>(task.partial + s), latent);
    finish(task, total);
  }

  template <int VECTORS>
  void finish(const Task& task, const LatentPartial<VECTORS>& total) const {
    for (int query = task.queries.begin, lane = 0; query < task.queries.end; ++query, ++lane) {
      const float* from = reinterpret_cast<const float*>(total.out) + lane;
      const float inverse = 1.f / total.sum[lane / LANES][lane % LANES];
      alignas(64) float own[MAX_LATENT];
      for (int c = 0; c < latent; ++c) own[c] = from[c * VECTORS * LANES];
      Act<T>* to = out.row(query / heads) + query % heads * latent;
      for (int c = 0; c < latent; c += LANES) store(to + c, load(own + c) * inverse);
    }
  }
};
