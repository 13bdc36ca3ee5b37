// Multiplies a token's routing weights by a learned scale for each expert.
#pragma once
#include "op.h"

struct ScaleByExpert : RowOp {
  using RowOp::RowOp;
  Array<float> weights = arg();
  Array<const int32_t> ids = arg();
  Array<const float> scales = arg();

  int rows() const override { return weights.rows(); }

  void run_row(int r) override {
    for (int j = 0; j < ids.cols; ++j) weights.row(r)[j] *= scales[ids.row(r)[j]];
  }
};
