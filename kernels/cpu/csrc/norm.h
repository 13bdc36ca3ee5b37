// RMS normalisation, and the row selection that comes before the last one.
#pragma once
#include "op.h"
#include "tile.h"

INLINE float rms_scale(const float* x, int width, float eps) {
  Floats squares{};
  for (int i = 0; i < width; i += LANES) squares = fma(load(x + i), load(x + i), squares);
  return 1.f / std::sqrt(lane_sum(squares) / width + eps);
}

template <class Out>
INLINE void rms_norm(const float* x, const float* weight, int width, float eps, Out* out) {
  const float scale = rms_scale(x, width, eps);
  for (int i = 0; i < width; i += LANES) store(out + i, load(x + i) * scale * load(weight + i));
}

template <class T>
struct RmsNorm : RowOp {
  using RowOp::RowOp;
  Array<const float> x = arg(), weight = arg();
  float eps = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return x.rows(); }
  void run_row(int r) override { rms_norm(x.row(r), weight.data, x.cols, eps, out.row(r)); }
};

struct AddNormed : RowOp {
  using RowOp::RowOp;
  Array<float> hidden = arg();
  Array<const float> x = arg(), weight = arg();
  float eps = arg();

  int rows() const override { return hidden.rows(); }

  void run_row(int r) override {
    const float scale = rms_scale(x.row(r), x.cols, eps);
    for (int i = 0; i < x.cols; i += LANES)
      store(hidden.row(r) + i, fma(load(x.row(r) + i) * scale, load(weight.data + i), load(hidden.row(r) + i)));
  }
};

// Selects rows of any type, treating them as bytes.
struct Select : RowOp {
  using RowOp::RowOp;
  Array<const int32_t> chosen = arg();
  Array<const char> x = arg();
  Array<char> out = arg();

  int rows() const override { return chosen.rows(); }
  void run_row(int r) override { std::memcpy(out.row(r), x.row(chosen[r]), x.cols); }
};
