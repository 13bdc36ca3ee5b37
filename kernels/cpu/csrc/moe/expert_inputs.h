// Scales a token by its routing weight, for a MoE layer that applies the weight before the expert.
#pragma once
#include "op.h"
#include "tile.h"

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
