// The operations that only encoders need, and the pooling of a sequence's rows.
#pragma once
#include "op.h"
#include "tile.h"

template <class T>
struct LayerNorm : RowOp {
  using RowOp::RowOp;
  Array<float> hidden = arg();
  Array<const float> weight = arg(), bias = arg();
  float eps = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return hidden.rows(); }

  void run_row(int r) override {
    float* x = hidden.row(r);
    const int width = hidden.cols;
    Floats sums{}, squares{};
    for (int i = 0; i < width; i += LANES) sums += load(x + i);
    const float mean = lane_sum(sums) / width;
    for (int i = 0; i < width; i += LANES) squares = fma(load(x + i) - mean, load(x + i) - mean, squares);
    const float scale = 1.f / std::sqrt(lane_sum(squares) / width + eps);
    for (int i = 0; i < width; i += LANES) {
      const Floats normed = fma((load(x + i) - mean) * scale, load(weight.data + i), load(bias.data + i));
      store(x + i, normed);
      store(out.row(r) + i, normed);
    }
  }
};

template <class T>
struct Gelu : RowOp {
  using RowOp::RowOp;
  Array<const float> x = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return x.rows(); }

  // The normal distribution's tail by Abramowitz and Stegun's 26.2.17, which is good to 1e-7.
  void run_row(int r) override {
    static constexpr float terms[] = {0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f};
    for (int i = 0; i < x.cols; i += LANES) {
      const Floats v = load(x.row(r) + i), size = larger(-v, v), t = 1.f / fma(size, splat(0.2316419f), splat(1.f));
      Floats sum = splat(terms[4]);
      UNROLL for (int k = 3; k >= 0; --k) sum = fma(sum, t, splat(terms[k]));
      const Floats tail = sum * t * exp2(v * v * (-0.5f * LOG2E)) * 0.3989422804f;
      store(out.row(r) + i, larger(Floats{}, v) - size * tail);
    }
  }
};

template <class T>
struct PoolRows : RowOp {
  using RowOp::RowOp;
  Array<const Act<T>> x = arg();
  Array<const int32_t> query_starts = arg();
  Array<float> out = arg();

  int rows() const override { return query_starts.rows() - 1; }

  void run_row(int s) override {
    const int begin = query_starts[s], count = query_starts[s + 1] - begin;
    for (int i = 0; i < x.cols; i += LANES) {
      const Floats first = load(x.row(begin) + i);
      Floats last = first, top = first, total = first, weighted = first;
      for (int r = 1; r < count; ++r) {
        last = load(x.row(begin + r) + i);
        top = larger(top, last), total += last, weighted = fma(last, splat(r + 1), weighted);
      }
      int part = 0;
      for (Floats result : {first, last, top, total, weighted}) store(out.row(s) + part++ * x.cols + i, result);
    }
  }
};
