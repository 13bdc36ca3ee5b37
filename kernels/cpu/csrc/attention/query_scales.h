// Multiplies a token's queries by a scale that grows in steps with its position.
#pragma once
#include "op.h"

struct ScaleByPosition : RowOp {
  using RowOp::RowOp;
  Array<float> x = arg();
  int num_columns = arg();
  Array<const int32_t> positions = arg();
  Array<const float> scales = arg();
  int period = arg();
  int offset = arg();

  int rows() const override { return x.rows(); }

  void run_row(int r) override {
    const float scale = scales[(positions[r] + offset) / period];
    for (int i = 0; i < num_columns; ++i) x.row(r)[i] *= scale;
  }
};
