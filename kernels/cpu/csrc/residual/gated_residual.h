// Qwen 4's gated residual. kernels/interface/gated_residual.py has the formulas.
#pragma once
#include "norm.h"

template <class T>
struct NormalizeStreams : RowOp {
  using RowOp::RowOp;
  Array<const float> streams = arg(), weight = arg();
  float eps = arg();
  int count = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return streams.rows(); }

  void run_row(int r) override {
    for (int i = 0, size = streams.cols / count; i < streams.cols; i += size)
      rms_norm(streams.row(r) + i, weight.data + i, size, eps, out.row(r) + i);
  }
};

template <class T>
struct LowRankSilu : RowOp {
  using RowOp::RowOp;
  Array<const float> product = arg();
  float count = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return product.rows(); }

  void run_row(int r) override {
    for (int i = 0; i < out.cols; i += LANES) store(out.row(r) + i, silu(load(product.row(r) + i) / count));
  }
};

template <class T>
struct MixStreams : RowOp {
  using RowOp::RowOp;
  Array<const Act<T>> normed = arg();
  Array<const float> logits = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return normed.rows(); }

  void run_row(int r) override {
    for (int i = 0; i < out.cols; i += LANES) {
      Floats sum{};
      for (int j = i; j < normed.cols; j += out.cols) sum += load(normed.row(r) + j) / sigmoid_divisor(load(logits.row(r) + j));
      store(out.row(r) + i, sum / float(normed.cols / out.cols));
    }
  }
};

struct AddToStreams : RowOp {
  using RowOp::RowOp;
  Array<float> streams = arg();
  Array<const float> result = arg(), product = arg();

  int rows() const override { return streams.rows(); }

  void run_row(int r) override {
    const int count = streams.cols / result.cols;
    for (int s = 0; s < count; ++s) {
      const Floats gate = 2.f / sigmoid_divisor(splat(product.row(r)[product.cols - count + s] / count));
      float* stream = streams.row(r) + s * result.cols;
      for (int i = 0; i < result.cols; i += LANES) store(stream + i, fma(load(result.row(r) + i), gate, load(stream + i)));
    }
  }
};
