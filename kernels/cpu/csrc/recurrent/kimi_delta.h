// Kimi delta attention: the gated delta rule, with a decay for each key channel. It shares `Recur`'s convolution and pages.
#pragma once
#include "recurrent/recurrent.h"

// `mixed` and `out` are scratch space here, and `normed` is the result. `Recur`'s skips and squares are unused.
template <class T>
struct KimiDelta : Recur {
  using Recur::Recur;
  Array<const float> steps = arg(), strengths = arg();
  float min_log_decay = arg(), eps = arg();
  Array<Act<T>> normed = arg();

  void run(int stage, int task) override {
    if (!stage) return Recur::run(stage, task);
    const int sequence = task % (query_starts.rows() - 1), head = task / (query_starts.rows() - 1);
    int column = 0;
    for (; column + 4 * LANES <= values; column += 4 * LANES) scan_strip<4>(sequence, head, column);
    for (; column < values; column += LANES) scan_strip<1>(sequence, head, column);
    for (int r = query_starts[sequence]; r < query_starts[sequence + 1]; ++r)
      rms_norm(out.row(r) + head * values, gains.data, values, eps, normed.row(r) + head * values);
  }

  // A state's columns do not affect each other, so a strip of them stays in the L1 cache for all the rows.
  template <int WIDTH>
  void scan_strip(int sequence, int head, int column) const {
    constexpr int STRIP = WIDTH * LANES;
    alignas(64) float own[MAX_HEAD * STRIP], decays[MAX_HEAD], decayed_key[MAX_HEAD];
    const int64_t place = (int64_t(head) * values + column) * keys;
    const float* from = source(sequence) ? source(sequence) + place : (std::fill_n(own, keys * STRIP, 0.f), own);

    for (int r = query_starts[sequence]; r < query_starts[sequence + 1]; ++r) {
      const float *query = mixed.row(r) + head * keys, *key = query + heads * keys;
      const float* value = mixed.row(r) + 2 * heads * keys + head * values + column;
      for (int k = 0; k < keys; k += LANES) {
        const Floats step = load(steps.row(r) + head * keys + k) + load(step_bias.data + head * keys + k);
        const Floats decay = exp2(min_log_decay * LOG2E / sigmoid_divisor(step * rates[head]));
        store(decays + k, decay);
        store(decayed_key + k, decay * load(key + k));
      }

      Floats change[WIDTH], sums[WIDTH] = {};
      for (int k = 0; k < keys; ++k) UNROLL for (int v = 0; v < WIDTH; ++v)
        sums[v] = fma(load(from + k * STRIP + v * LANES), splat(decayed_key[k]), sums[v]);
      const Floats divisor = sigmoid_divisor(splat(strengths.row(r)[head]));
      UNROLL for (int v = 0; v < WIDTH; ++v) {
        change[v] = (load(value + v * LANES) - sums[v]) / divisor;
        sums[v] = Floats{};
      }

      float* to = slots[r] < 0 ? own : states.row(slots[r]) + place;
      for (int k = 0; k < keys; ++k) UNROLL for (int v = 0; v < WIDTH; ++v) {
        const int i = k * STRIP + v * LANES;
        const Floats next = fma(splat(key[k]), change[v], load(from + i) * decays[k]);
        store(to + i, next);
        sums[v] = fma(next, splat(query[k]), sums[v]);
      }
      UNROLL for (int v = 0; v < WIDTH; ++v) store(out.row(r) + head * values + column + v * LANES, sums[v]);
      from = to;
    }
  }
};
