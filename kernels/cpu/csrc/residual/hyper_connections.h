// Several residual streams, and the hyper-connections between them. See kernels/interface/hyper_connections.py.
#pragma once
#include "norm.h"

constexpr int MAX_STREAMS = 8;  // repeated in kernels/interface/shapes.py

// Returns the LANES channels at `x` of the sum of `count` streams, each times its entry of `weights`.
INLINE Floats sum_of_streams(const float* x, int width, int count, const float* weights, int weights_apart = 1) {
  Floats sum{};
  for (int s = 0; s < count; ++s) sum = fma(load(x + s * width), splat(weights[s * weights_apart]), sum);
  return sum;
}

struct RepeatStreams : RowOp {
  using RowOp::RowOp;
  Array<const float> hidden = arg();
  Array<float> streams = arg();

  int rows() const override { return hidden.rows(); }

  void run_row(int r) override {
    for (int i = 0; i < streams.cols; i += hidden.cols) std::copy_n(hidden.row(r), hidden.cols, streams.row(r) + i);
  }
};

struct MeanOfStreams : RowOp {
  using RowOp::RowOp;
  Array<const float> streams = arg();
  Array<float> out = arg();

  int rows() const override { return streams.rows(); }

  void run_row(int r) override {
    const int n = streams.cols / out.cols;
    const float share = 1.f / n;
    for (int i = 0; i < out.cols; i += LANES)
      store(out.row(r) + i, sum_of_streams(streams.row(r) + i, out.cols, n, &share, 0));
  }
};

struct ReadStreams : RowOp {
  using RowOp::RowOp;
  Array<const float> streams = arg(), matrix = arg(), bias = arg(), scale = arg();
  float norm_eps = arg(), eps = arg();
  int sinkhorn_iters = arg();
  Array<float> x = arg(), gates = arg();  // the hyper head has no gates
  int n = streams.cols / x.cols;

  int rows() const override { return streams.rows(); }

  void run_row(int r) override {
    float logits[(2 + MAX_STREAMS) * MAX_STREAMS], pre[MAX_STREAMS];
    project(streams.row(r), logits);
    for (int s = 0; s < n; ++s) pre[s] = sigmoid(logits[s]) + eps;
    for (int i = 0; i < x.cols; i += LANES) store(x.row(r) + i, sum_of_streams(streams.row(r) + i, x.cols, n, pre));
    if (!gates.data) return;
    for (int s = 0; s < n; ++s) gates.row(r)[s] = 2 * sigmoid(logits[n + s]);
    sinkhorn(logits + 2 * n, gates.row(r) + n);
  }

 private:
  static float sigmoid(float logit) { return 1 / sigmoid_divisor(splat(logit))[0]; }

  // Writes a token's logits. It takes several at a time, to keep independent sums in flight.
  void project(const float* token, float* logits) const {
    constexpr int TOGETHER = 4;
    const float norm = rms_scale(token, streams.cols, norm_eps);
    for (int first = 0; first < matrix.capacity; first += TOGETHER) {
      with_constant<TOGETHER>(matrix.capacity - first, [&](auto count) {
        Floats sums[TOGETHER]{};
        for (int i = 0; i < streams.cols; i += LANES)
          for (int j = 0; j < count(); ++j) accumulate(sums[j], load(token + i), load(matrix.row(first + j) + i));
        for (int j = 0; j < count(); ++j)
          logits[first + j] = lane_sum(sums[j]) * norm * scale[std::min((first + j) / n, 2)] + bias[first + j];
      });
    }
  }

  // Writes the nearly doubly stochastic matrix [n, n] of those logits. The softmax is the first row step.
  void sinkhorn(const float* logits, float* comb) const {
    for (int row = 0; row < n; ++row) {
      const float top = *std::max_element(logits + row * n, logits + (row + 1) * n);
      for (int i = row * n; i < (row + 1) * n; ++i) comb[i] = exp2(splat((logits[i] - top) * LOG2E))[0];
    }
    normalize_lines(comb, n, 1, 0);
    for (int i = 0; i < n * n; ++i) comb[i] += eps;
    for (int iteration = 0; iteration < sinkhorn_iters; ++iteration) {
      if (iteration) normalize_lines(comb, n, 1, eps);
      normalize_lines(comb, 1, n, eps);
    }
  }

  // Divides each row, or each column, by its sum plus `extra`.
  void normalize_lines(float* comb, int lines_apart, int entries_apart, float extra) const {
    for (int line = 0; line < n; ++line) {
      float* entries = comb + line * lines_apart;
      float sum = 0;
      for (int i = 0; i < n; ++i) sum += entries[i * entries_apart];
      for (int i = 0; i < n; ++i) entries[i * entries_apart] /= sum + extra;
    }
  }
};

struct WriteStreams : RowOp {
  using RowOp::RowOp;
  Array<float> streams = arg();
  Array<const float> result = arg(), gates = arg();

  int rows() const override { return streams.rows(); }

  void run_row(int r) override {
    const int width = result.cols, n = streams.cols / width;
    const float *post = gates.row(r), *comb = post + n;
    for (int i = 0; i < width; i += LANES) {
      Floats mixed[MAX_STREAMS];
      for (int s = 0; s < n; ++s) mixed[s] = sum_of_streams(streams.row(r) + i, width, n, comb + s, n);
      for (int s = 0; s < n; ++s)
        store(streams.row(r) + s * width + i, fma(load(result.row(r) + i), splat(post[s]), mixed[s]));
    }
  }
};
