// Elementwise operations on a matrix product: gated activations, scalings and soft caps.
#pragma once
#include <functional>

#include "linear.h"

// Mirrors `GatedActivation` in kernels/interface/shapes.py. With SiLU's numbers it gives the bits of `silu`.
struct GateRule {
  float linear, cubic, limit, shift;

  explicit GateRule(Arguments& arg) : linear(arg()), cubic(arg()), limit(arg()), shift(arg()) {}

  INLINE Floats operator()(Floats g, Floats v) const {
    g = below_limit(g), v = below_limit(larger(splat(-limit), v));
    return g / sigmoid_divisor(g * fma(g * cubic, g, splat(linear))) * (v + shift);
  }

  INLINE Floats below_limit(Floats x) const { return -larger(splat(-limit), -x); }
};

INLINE Floats squared_relu(Floats x) {
  const Floats positive = larger(Floats{}, x);
  return positive * positive;
}

// Returns the column of a gated matrix's product that holds a gate (part 0) or its value.
constexpr int in_panels(int part, int column) {
  constexpr int HALF = PANEL / 2;
  return column / HALF * PANEL + part * HALF + column % HALF;
}

// Applies the gated activation to a product that has already been computed.
template <class T>
struct Gate : RowOp {
  using RowOp::RowOp;
  Array<const float> product = arg();
  int gated = arg();  // whether the product is in a gated matrix's panel order; if not, all gates precede all values
  GateRule rule{arg};
  Array<Act<T>> out = arg();

  int rows() const override { return product.rows(); }

  void run_row(int r) override {
    auto half = [&](int part, int i) { return load(product.row(r) + (gated ? in_panels(part, i) : part * out.cols + i)); };
    for (int i = 0; i < out.cols; i += LANES) store(out.row(r) + i, rule(half(0, i), half(1, i)));
  }
};

struct ScaleBySigmoid : RowOp {
  using RowOp::RowOp;
  Array<float> x = arg();
  Array<const float> logits = arg();

  int rows() const override { return x.rows(); }

  void run_row(int r) override {
    const Floats divisor = sigmoid_divisor(splat(logits[r]));
    for (int i = 0; i < x.cols; i += LANES) store(x.row(r) + i, load(x.row(r) + i) / divisor);
  }
};

// The rows are padded to whole vectors.
struct SoftCap : RowOp {
  using RowOp::RowOp;
  Array<float> x = arg();
  float cap = arg();

  int rows() const override { return x.rows(); }

  void run_row(int r) override {
    for (int i = 0; i < x.cols; i += LANES) store(x.row(r) + i, tanh(load(x.row(r) + i) * (1 / cap)) * cap);
  }
};

template <class T>
struct SigmoidGate : RowOp {
  using RowOp::RowOp;
  Array<Act<T>> x = arg();
  Array<const float> logits = arg();

  int rows() const override { return x.rows(); }

  void run_row(int r) override {
    for (int i = 0; i < x.cols; i += LANES)
      store(x.row(r) + i, load(x.row(r) + i) / sigmoid_divisor(load(logits.row(r) + i)));
  }
};

template <class T>
struct SquaredRelu : RowOp {
  using RowOp::RowOp;
  Array<const float> product = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return product.rows(); }

  void run_row(int r) override {
    for (int i = 0; i < out.cols; i += LANES) store(out.row(r) + i, squared_relu(load(product.row(r) + i)));
  }
};

struct ScaleColumns : RowOp {
  using RowOp::RowOp;
  Array<float> x = arg();
  Array<const float> gains = arg();

  int rows() const override { return x.rows(); }
  void run_row(int r) override { std::transform(x.row(r), x.row(r) + x.cols, gains.data, x.row(r), std::multiplies{}); }
};
