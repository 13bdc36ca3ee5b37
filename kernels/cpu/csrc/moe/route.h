// MoE routing: chooses a token's experts, finds a copy of each, and sums their results.
#pragma once
#include <cfloat>
#include <functional>

#include "op.h"
#include "tile.h"

constexpr int MAX_EXPERTS = 1024;

// kernels/reference/moe_routing.py is the specification. `logits`' rows are padded to whole vectors.
struct Route : RowOp {
  using RowOp::RowOp;
  Array<const float> logits = arg(), bias = arg();
  int chooses = arg();  // if not, `ids` holds the experts already
  int sqrt_softplus = arg(), sigmoid = arg(), groups = arg(), top_groups = arg(), best_alone = arg(), normalize = arg();
  float scale = arg();
  Array<int32_t> ids = arg();
  Array<float> weights = arg();

  int rows() const override { return logits.rows(); }

  void run_row(int r) override {
    alignas(64) float scores[MAX_EXPERTS], merits[MAX_EXPERTS];
    const int count = logits.cols;
    score(logits.row(r), scores);
    for (int e = 0; e < count; ++e) {
      const float merit = bias.data ? scores[e] + bias[e] : scores[e];
      merits[e] = merit == merit ? merit : -FLT_MAX / 4;  // a row of NaN must still name real experts
    }
    if (groups > 1) keep_best_groups(merits);
    for (int j = 0; chooses && j < ids.cols; ++j) ids.row(r)[j] = take_best(merits, count);

    float total = 0;
    for (int j = 0; j < ids.cols; ++j) total += weights.row(r)[j] = scores[ids.row(r)[j]];
    const float factor = normalize ? scale / (total + 1e-20f) : scale;
    for (int j = 0; j < ids.cols; ++j) weights.row(r)[j] *= factor;
  }

  void score(const float* x, float* scores) const {
    const int count = logits.cols;
    if (sqrt_softplus) {
      for (int i = 0; i < count; i += LANES) store(scores + i, softplus(load(x + i)));
      for (int e = 0; e < count; ++e) scores[e] = std::sqrt(scores[e]);
      return;
    }
    if (sigmoid) {
      for (int i = 0; i < count; i += LANES) store(scores + i, 1.f / sigmoid_divisor(load(x + i)));
      return;
    }
    const float top = *std::max_element(x, x + count);
    for (int i = 0; i < count; i += LANES) store(scores + i, exp2((load(x + i) - top) * LOG2E));
    float total = 0;
    for (int e = 0; e < count; ++e) total += scores[e];
    for (int e = 0; e < count; ++e) scores[e] /= total;
  }

  // Sums the series of log(1 + t) = 2 atanh(t / (2 + t)), so that no bit depends on the machine's maths library.
  static Floats softplus(Floats x) {
    const Floats t = exp2(larger(x, -x) * -LOG2E), ratio = t / (2.f + t);
    Floats series{};
    for (int power = 15; power > 0; power -= 2) series = fma(series, ratio * ratio, splat(2.f / power));
    return fma(series, ratio, larger(Floats{}, x));
  }

  void keep_best_groups(float* merits) const {
    const int size = logits.cols / groups;
    float worth[MAX_EXPERTS];
    for (int g = 0; g < groups; ++g) {
      float best = -INFINITY, second = best;
      for (int e = g * size; e < (g + 1) * size; ++e)
        second = std::max(second, std::min(best, merits[e])), best = std::max(best, merits[e]);
      worth[g] = best_alone ? best : best + second;
    }
    for (int kept = 0; kept < top_groups; ++kept) take_best(worth, groups);
    for (int g = 0; g < groups; ++g)
      if (worth[g] != -INFINITY) std::fill_n(merits + g * size, size, -INFINITY);
  }

  static int take_best(float* values, int count) {
    float* best = std::max_element(values, values + count);
    *best = -INFINITY;
    return best - values;
  }
};

struct Place : Op {
  using Op::Op;
  Array<const int32_t> ids = arg(), real = arg(), copies = arg();
  Array<int64_t> counts = arg();
  int first = arg(), step = arg();
  Array<int32_t> slots = arg();

  int plan(int, int) override { return 1; }

  void run(int, int) override {
    for (int r = 0; r < ids.rows(); ++r)
      for (int j = 0; j < ids.cols; ++j) {
        const int32_t expert = ids.row(r)[j], *own = copies.row(expert);
        slots.row(r)[j] = r < real[0] && r % step == first ? own[1 + counts[expert]++ % own[0]] : -1;
      }
  }
};

template <class T>
struct Combine : RowOp {
  using RowOp::RowOp;
  Array<const Act<T>> results = arg();
  Array<const int32_t> slots = arg();
  Array<const float> weights = arg();
  Array<float> out = arg();

  int rows() const override { return slots.rows(); }

  void run_row(int r) override {
    float* sum = out.row(r);
    std::fill_n(sum, out.cols, 0.f);
    for (int j = 0; j < slots.cols; ++j) {
      if (slots.row(r)[j] < 0) continue;
      const Act<T>* from = results.row(r) + j * out.cols;
      const Floats weight = splat(weights.row(r)[j]);
      for (int i = 0; i < out.cols; i += LANES) store(sum + i, fma(load(from + i), weight, load(sum + i)));
    }
  }
};
