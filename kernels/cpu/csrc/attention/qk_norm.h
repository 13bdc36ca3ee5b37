// RMS norms across all of a token's query heads and across all its key heads, in two steps so that ranks can sum between.
#pragma once
#include "op.h"
#include "tile.h"

struct QKMeanSquares : RowOp {
  using RowOp::RowOp;
  Array<const float> qkv = arg();
  int query_width = arg(), key_width = arg();
  float query_factor = arg(), key_factor = arg();
  Array<float> out = arg();

  int rows() const override { return qkv.rows(); }

  static INLINE float sum_of_squares(const float* x, int width) {
    Floats squares{};
    for (int i = 0; i < width; i += LANES) squares = fma(load(x + i), load(x + i), squares);
    return lane_sum(squares);
  }

  void run_row(int r) override {
    std::fill_n(out.row(r), out.cols, 0.f);
    out.row(r)[0] = sum_of_squares(qkv.row(r), query_width) * query_factor;
    out.row(r)[1] = sum_of_squares(qkv.row(r) + query_width, key_width) * key_factor;
  }
};

struct NormalizeQK : RowOp {
  using RowOp::RowOp;
  Array<float> qkv = arg();
  Array<const float> mean_squares = arg(), q_norm = arg(), k_norm = arg();
  float eps = arg();

  int rows() const override { return qkv.rows(); }

  INLINE void normalize(float* x, const Array<const float>& weight, float mean_square) const {
    const float scale = 1.f / std::sqrt(mean_square + eps);
    for (int i = 0; i < weight.capacity; i += LANES) store(x + i, load(x + i) * scale * load(weight.data + i));
  }

  void run_row(int r) override {
    normalize(qkv.row(r), q_norm, mean_squares.row(r)[0]);
    normalize(qkv.row(r) + q_norm.capacity, k_norm, mean_squares.row(r)[1]);
  }
};
