// Converts float32 rows to activations.
#pragma once
#include "op.h"
#include "tile.h"

template <class T>
struct Cast : RowOp {
  using RowOp::RowOp;
  Array<const float> x = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return x.rows(); }

  void run_row(int r) override {
    for (int i = 0; i < x.cols; i += LANES) store(out.row(r) + i, load(x.row(r) + i));
  }
};
