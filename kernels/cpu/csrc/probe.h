// Loops that do nothing but read or multiply, for measuring the machine's limits.
#pragma once
#include "op.h"
#include "tile.h"

// Sums each row of `x` into `out`.
struct ReadProbe : Op {
  using Op::Op;
  Array<const float> x = arg();
  Array<float> out = arg();

  int plan(int, int) override { return x.rows(); }

  void run(int, int r) override {
    Floats sums[4] = {};
    for (const float *p = x.row(r), *end = p + x.cols; p < end; p += 4 * LANES)
      UNROLL for (int v = 0; v < 4; ++v) {
        if (v * LANES % 16 == 0) prefetch(p + v * LANES + 512);
        sums[v] += load(p + v * LANES);
      }
    out[r] = lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }
};

// Each task multiplies ones that stay in L1, so the sum that it leaves in `out` counts its products.
template <class T>
struct MultiplyProbe : Op {
  using Op::Op;
  Array<const Act<T>> left = arg();
  Array<const T> right = arg();
  int repeats = arg();
  Array<float> out = arg();

  int plan(int, int) override { return out.rows(); }

  void run(int, int task) override {
    Tile<T, TILE_ROWS, 2> tile;
    tile.clear();
    const Word* words = reinterpret_cast<const Word*>(right.data);
    for (int i = 0; i < repeats; ++i)
      for (int w = 0; w < left.cols / PER_WORD<T>; ++w)
        tile.step(left.data + w * PER_WORD<T>, left.stride, [&](int v) { return words + (2 * w + v) * LANES; });
    float sums[TILE_ROWS * 2 * LANES];
    tile.store_to(sums, 2 * LANES);
    out[task] = 0;
    for (float sum : sums) out[task] += sum;
  }
};
