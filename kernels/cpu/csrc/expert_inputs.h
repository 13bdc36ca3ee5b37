// Prepares the tokens that a MoE layer sends to its routed experts, where they are not the layer's own input.
#pragma once
#include "op.h"
#include "tile.h"

template <class T>
struct RoundProduct : RowOp {
  using RowOp::RowOp;
  Array<const float> product = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return product.rows(); }

  void run_row(int r) override {
    for (int i = 0; i < out.cols; i += LANES) store(out.row(r) + i, load(product.row(r) + i));
  }
};

template <class T>
struct WeighInputs : RowOp {
  using RowOp::RowOp;
  Array<const Act<T>> x = arg();
  Array<const float> weights = arg();
  Array<Act<T>> out = arg();
  Array<float> ones = arg();

  int rows() const override { return x.rows(); }

  void run_row(int r) override {
    const Floats weight = splat(weights.row(r)[0]);
    for (int i = 0; i < out.cols; i += LANES) store(out.row(r) + i, load(x.row(r) + i) * weight);
    ones.row(r)[0] = 1;
  }
};
