// The indexer that chooses whole pools of consecutive keys. A token's row in the cache is its key and then its gates.
#pragma once
#include "attention/indexer.h"
#include "attention/latent.h"

// The first stage stores every token. In the second, a pool's last token replaces its key with the pool's.
template <class T>
struct PoolKeys : Op {
  using Op::Op;
  Array<const float> keys = arg(), gates = arg(), bias = arg();
  Array<const int32_t> slots = arg();
  Array<T> cache = arg();

  const int size = keys.cols, pool = bias.capacity;

  int stages() const override { return 2; }
  int plan(int, int) override { return keys.rows(); }

  void run(int stage, int r) override {
    if (slots[r] < 0) return;
    if (!stage) return store_row(r);
    if (slots[r] % pool == pool - 1) store_pooled(slots[r] + 1 - pool);
  }

  void store_row(int r) const {
    T* to = latent_row(cache, slots[r]);
    for (int i = 0; i < size; i += LANES) {
      store(to + i, load(keys.row(r) + i));
      store(to + size + i, load(gates.row(r) + i));
    }
  }

  void store_pooled(int first_slot) const {
    for (int i = 0; i < size; i += LANES) {
      Floats logits[PAGE], max = splat(-INFINITY), total{}, sum{};
      for (int t = 0; t < pool; ++t) {
        logits[t] = load(latent_row(cache, first_slot + t) + size + i) + load(bias.row(t) + i);
        max = larger(max, logits[t]);
      }
      for (int t = 0; t < pool; ++t) {
        const Floats weight = exp2((logits[t] - max) * LOG2E);
        total += weight;
        sum = fma(weight, load(latent_row(cache, first_slot + t) + i), sum);
      }
      store(latent_row(cache, first_slot + pool - 1) + i, sum / total);
    }
  }
};

template <class T>
struct ChoosePools : Op {
  using Op::Op;
  Array<const Act<T>> queries = arg();
  Array<const float> weights = arg();
  Array<const int32_t> positions = arg(), query_starts = arg(), page_starts = arg(), page_ids = arg();
  Array<const T> cache = arg();
  int pool = arg();
  Array<int32_t> chosen = arg(), last = arg();

  const int size = queries.cols / weights.cols;

  int plan(int, int) override { return queries.rows(); }

  void run(int, int r) override {
    const int sequence = std::upper_bound(query_starts.data, query_starts.data + query_starts.rows(), r) - query_starts.data - 1;
    const int32_t* table = &page_ids[page_starts[sequence]];
    auto slot = [&](int position) { return table[position / PAGE] * PAGE + position % PAGE; };
    const int count = (positions[r] + 1) / pool;

    // Gathers pooled keys as the right operand of a `Tile`. Spare columns repeat the last pool.
    alignas(64) Word gathered[MAX_HEAD * PAGE];
    auto score = [&](int first, float* out) {
      for (int column = 0; column < PAGE; ++column) {
        const T* key = latent_row(cache, slot(std::min(first + column + 1, count) * pool - 1));
        for (int w = 0; w < size / PER_WORD<T>; ++w) gathered[w * PAGE + column] = read<Word>(key + w * PER_WORD<T>);
      }
      score_index_keys<T>(queries.row(r), weights.row(r), weights.cols, size, gathered, out);
    };

    int32_t* to = chosen.row(r);
    for (const int best : best_candidates(count, chosen.cols / pool, score))
      for (int t = 0; t < pool; ++t) *to++ = slot(best * pool + t);
    for (int position = count * pool; position <= positions[r]; ++position) *to++ = slot(position);
    last[r] = to - chosen.row(r) - 1;
    std::fill(to, chosen.row(r) + chosen.cols, -1);
  }
};
