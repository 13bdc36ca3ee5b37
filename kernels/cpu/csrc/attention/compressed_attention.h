// DeepSeek-V4's attention. See kernels/interface/compressed_attention.py. A cache arrives as its rows, end to end.
#pragma once
#include <numeric>
#include <vector>

#include "attention/latent.h"

// Finds each token's page table.
struct TokenTables {
  Array<const int32_t> query_starts, page_starts, page_ids;

  explicit TokenTables(Arguments& arg) : query_starts(arg()), page_starts(arg()), page_ids(arg()) {}

  const int32_t* of(int r) const {
    const int32_t* starts = query_starts.data;
    return &page_ids[page_starts[std::upper_bound(starts, starts + query_starts.rows(), r) - starts - 1]];
  }
};

INLINE int token_row(const int32_t* table, int position) { return table[position / PAGE] * PAGE + position % PAGE; }
INLINE int entry_row_at(int slot, int rate) { return slot / PAGE * ceil_div(PAGE, rate) + slot % PAGE / rate; }
INLINE int entry_row(const int32_t* table, int entry, int rate) {
  return entry_row_at(token_row(table, (entry + 1) * rate - 1), rate);
}

// Applies RoPE to the last channels of `x` in place, and stores all of `x`. A `direction` of -1 undoes RoPE.
template <class Out>
INLINE void store_rotated(float* x, int size, const Array<const float>& rotations, int position, Out* out,
                          float direction = 1) {
  const int pairs = rotations.cols / 2;
  const float* angles = rotations.row(position);
  float* pair = x + size - 2 * pairs;
  for (int i = 0; i < pairs; ++i, pair += 2) {
    const float cos = angles[i], sin = angles[pairs + i] * direction, even = pair[0], odd = pair[1];
    pair[0] = even * cos - odd * sin;
    pair[1] = odd * cos + even * sin;
  }
  for (int i = 0; i < size; i += LANES) store(out + i, load(x + i));
}

template <class T>
struct RotateQueries : RowOp {
  using RowOp::RowOp;
  Array<const float> q = arg();
  int size = arg(), normalizes = arg();
  float eps = arg();
  Array<const float> rotations = arg();
  Array<const int32_t> positions = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return q.rows(); }

  void run_row(int r) override {
    alignas(64) float head[MAX_LATENT];
    for (int first = 0; first < q.cols; first += size) {
      const float* x = q.row(r) + first;
      const float scale = normalizes ? rms_scale(x, size, eps) : 1;
      for (int i = 0; i < size; i += LANES) store(head + i, load(x + i) * scale);
      store_rotated(head, size, rotations, positions[r], out.row(r) + first);
    }
  }
};

template <class T>
struct StoreTokens : RowOp {
  using RowOp::RowOp;
  Array<const float> kv = arg(), norm = arg();
  float eps = arg();
  Array<const float> rotations = arg(), compressor_inputs = arg();
  Array<const int32_t> positions = arg(), slots = arg();
  Array<T> token_rows = arg();

  int rows() const override { return kv.rows(); }

  void run_row(int r) override {
    if (slots[r] < 0) return;
    alignas(64) float key[MAX_LATENT];
    T* to = token_rows.row(slots[r]);
    rms_norm(kv.row(r), norm.data, kv.cols, eps, key);
    store_rotated(key, kv.cols, rotations, positions[r], to);
    for (int i = 0; i < compressor_inputs.cols; i += LANES) store(to + kv.cols + i, load(compressor_inputs.row(r) + i));
  }
};

template <class T>
struct CompressTokens : RowOp {
  using RowOp::RowOp;
  Array<const T> token_rows = arg();
  TokenTables tables{arg};
  Array<const float> bias = arg(), norm = arg();
  float eps = arg();
  Array<const float> rotations = arg();
  Array<const int32_t> positions = arg(), slots = arg();
  Array<T> entry_rows = arg();
  const int rate = bias.capacity, size = entry_rows.cols;

  int rows() const override { return positions.rows(); }

  void run_row(int r) override {
    if (slots[r] < 0) return;
    T* to = entry_rows.row(entry_row_at(slots[r], rate));
    const int stop = positions[r] + 1;
    if (stop % rate) {
      if (stop % PAGE == 0 && stop % rate > (PAGE - 1) % rate) std::fill_n(to, size, T{});
      return;
    }
    alignas(64) float entry[MAX_LATENT];
    pool(tables.of(r), stop - rate, entry);
    rms_norm(entry, norm.data, size, eps, entry);
    store_rotated(entry, size, rotations, stop - rate, to);
  }

 private:
  // Writes the softmax-weighted mean for the group that begins at position `first`.
  void pool(const int32_t* table, int first, float* entry) const {
    const int begin = bias.cols > size && first ? first - rate : first;
    for (int i = 0; i < size; i += LANES) {
      auto each_token = [&](auto visit) {
        for (int position = begin; position < first + rate; ++position) {
          const int channel = i + (position < first ? 0 : bias.cols - size);
          const T* value = token_rows.row(token_row(table, position)) + channel;
          visit(load(value), load(value + bias.cols) + load(bias.row(position % rate) + channel));
        }
      };
      Floats top = splat(-INFINITY), total{}, sum{};
      each_token([&](Floats, Floats logit) { top = larger(top, logit); });
      each_token([&](Floats value, Floats logit) {
        const Floats weight = exp2((logit - top) * LOG2E);
        total += weight;
        sum = fma(weight, value, sum);
      });
      store(entry + i, sum / total);
    }
  }
};

// The heads lie across the lanes, and the keys are the left operand.
template <class T>
struct ChooseEntries : Op {
  using Op::Op;
  Array<const Act<T>> queries = arg();
  Array<const float> weights = arg();
  Array<const int32_t> positions = arg();
  Array<const T> entry_rows = arg();
  int rate = arg();
  TokenTables tables{arg};
  Array<int32_t> chosen = arg();

  static constexpr int BUNDLE = 2 * LANES, KEYS = TILE_ROWS;
  const int size = entry_rows.cols, padded_heads = ceil_div(weights.cols, BUNDLE) * BUNDLE;

  int plan(int, int) override { return queries.rows(); }

  void run(int, int r) override {
    static thread_local std::vector<float> scores;
    static thread_local std::vector<int> order;
    const int32_t* table = tables.of(r);
    const int count = (positions[r] + 1) / rate, kept = std::min(count, chosen.cols);
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    if (kept < count) {
      scores.resize(count + KEYS);
      score(r, table, count, scores.data());
      auto better = [own = scores.data()](int a, int b) { return own[a] != own[b] ? own[a] > own[b] : a < b; };
      std::nth_element(order.begin(), order.begin() + kept, order.end(), better);
      std::sort(order.begin(), order.begin() + kept);
    }
    for (int i = 0; i < kept; ++i) chosen.row(r)[i] = entry_row(table, order[i], rate);
    std::fill(chosen.row(r) + kept, chosen.row(r) + chosen.cols, -1);
  }

 private:
  // NaN counts as the best, so that the order is total and the fault shows.
  void score(int r, const int32_t* table, int count, float* scores) const {
    static thread_local std::vector<float> transposed;  // [size + 1][padded heads], with the heads' weights last
    transposed.assign((size + 1) * padded_heads, 0);
    float *by_channel = transposed.data(), *head_weights = by_channel + size * padded_heads;
    for (int h = 0; h < weights.cols; ++h) {
      for (int c = 0; c < size; ++c) by_channel[c * padded_heads + h] = widen(queries.row(r)[h * size + c]);
      head_weights[h] = weights.row(r)[h];
    }
    alignas(64) float keys[KEYS][MAX_LATENT];
    for (int first = 0; first < count; first += KEYS) {
      for (int k = 0; k < KEYS; ++k) {
        const T* key = entry_rows.row(entry_row(table, std::min(first + k, count - 1), rate));
        for (int c = 0; c < size; c += LANES) store(keys[k] + c, load(key + c));
      }
      Floats totals[KEYS] = {};
      for (int h = 0; h < padded_heads; h += BUNDLE) {
        Tile<float, KEYS, 2> tile;
        tile.clear();
        for (int c = 0; c < size; ++c)
          tile.step(keys[0] + c, MAX_LATENT, [&](int v) { return by_channel + c * padded_heads + h + v * LANES; });
        UNROLL for (int k = 0; k < KEYS; ++k) UNROLL for (int v = 0; v < 2; ++v)
          totals[k] = fma(larger(Floats{}, tile.sums[k][v]), load(head_weights + h + v * LANES), totals[k]);
      }
      for (int k = 0; k < KEYS; ++k) {
        const float total = lane_sum(totals[k]);
        scores[first + k] = total == total ? total : INFINITY;
      }
    }
  }
};

// A task is up to two vectors of one token's heads. It folds the sinks, the window and the entries, in that order.
template <class T>
struct CompressedAttention : Op {
  using Op::Op;
  Array<const Act<T>> queries = arg();
  Array<const float> sinks = arg(), rotations = arg();
  Array<const int32_t> positions = arg();
  Array<const T> token_rows = arg();
  int window = arg();
  TokenTables token_tables{arg};
  Array<const T> entry_rows = arg();
  int rate = arg();  // 0 if there are no entries
  Array<const int32_t> chosen = arg();
  TokenTables tables{arg};
  Array<Act<T>> out = arg();

  const int size = token_rows.cols, heads = sinks.capacity;
  int bundle = 0;  // heads in a task

  int plan(int, int threads) override {
    bundle = queries.rows() * heads < 2 * LANES * threads ? LANES : 2 * LANES;
    return queries.rows() * ceil_div(heads, bundle);
  }

  void run(int, int task) override {
    const int r = task / ceil_div(heads, bundle), first = task % ceil_div(heads, bundle) * bundle;
    const Range own{first, std::min(heads, first + bundle)};
    with_constant<2>(ceil_div(own.end - first, LANES), [&](auto vectors) { attend<vectors>(r, own); });
  }

 private:
  template <int VECTORS>
  void attend(int r, Range own) const {
    static thread_local std::vector<int32_t> listed;
    const int stop = positions[r] + 1;
    LatentPartial<VECTORS> total;
    total.clear(size);
    for (int lane = 0; lane < own.end - own.begin; ++lane) {
      total.max[lane / LANES][lane % LANES] = sinks[own.begin + lane] * LOG2E;
      total.sum[lane / LANES][lane % LANES] = 1;
    }

    const int32_t* table = token_tables.of(r);
    listed.clear();
    for (int position = std::max(0, stop - window); position < stop; ++position)
      listed.push_back(token_row(table, position));
    fold_rows(r, own, token_rows, listed.data(), listed.size(), total);

    if (chosen.data) {
      fold_rows(r, own, entry_rows, chosen.row(r), std::min(stop / rate, chosen.cols), total);
    } else if (rate) {
      table = tables.of(r);
      listed.clear();
      for (int entry = 0; entry < stop / rate; ++entry) listed.push_back(entry_row(table, entry, rate));
      fold_rows(r, own, entry_rows, listed.data(), listed.size(), total);
    }

    alignas(64) float head[MAX_LATENT];
    for (int lane = 0; lane < own.end - own.begin; ++lane) {
      const float* from = reinterpret_cast<const float*>(total.out) + lane;
      const float inverse = 1.f / total.sum[lane / LANES][lane % LANES];
      for (int c = 0; c < size; ++c) head[c] = from[c * VECTORS * LANES] * inverse;
      store_rotated(head, size, rotations, positions[r], out.row(r) + (own.begin + lane) * size, -1);
    }
  }

  // Folds the attention to the `count` rows that are `listed` into `total`, with latent attention's arithmetic.
  template <int VECTORS>
  __attribute__((noinline)) void fold_rows(int r, Range own, const Array<const T>& rows, const int32_t* listed,
                                           int count, LatentPartial<VECTORS>& total) const {
    if (!count) return;
    const Array<const T> pages{rows.data, nullptr, rows.capacity / PAGE, int(PAGE * rows.stride), PAGE * rows.stride};
    LatentSplit<T, VECTORS> split(pages, listed, true, QuantFormat::PLAIN, size, size);
    split.end = count;
    const float scale = LOG2E / std::sqrt(float(size));
    for (int lane = 0; lane < VECTORS * LANES; ++lane) {  // spare lanes repeat the last head
      const Act<T>* from = queries.row(r) + std::min(own.begin + lane, own.end - 1) * size;
      float* to = reinterpret_cast<float*>(split.queries) + lane;
      for (int c = 0; c < size; ++c) to[c * VECTORS * LANES] = widen(from[c]) * scale;
      split.reach[lane / LANES][lane % LANES] = count - 1;
    }
    LatentPartial<VECTORS> next;
    for (int s = 0; s * SPLIT < count; ++s) split.run(s, next), total.fold(next, size);
  }
};
