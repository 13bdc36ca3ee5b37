// Recurrent layers: a short convolution, then the gated delta rule or Mamba-2's, one row after another.
//
// A prompt's rows go through the very steps that a decoded row does, so no bit depends on where a chunk ends.
// A page holds each head's state as strips [keys][columns], and then the convolution's last inputs.
#pragma once
#include "attention/cache.h"

constexpr int MAX_TAPS = 8;

INLINE float exp_of(float x) { return exp2(splat(x * LOG2E))[0]; }

// Uses the series of atanh, since the last bit of the C library's logarithm may differ between hosts.
INLINE float softplus(float x) {
  const float small = exp_of(-std::abs(x)), s = small / (2 + small);
  float sum = 0;
  for (int n = 15; n > 0; n -= 2) sum = sum * s * s + 1.f / n;
  return std::max(x, 0.f) + 2 * s * sum;
}

// `RecurrentLayerShape` in kernels/interface/shapes.py explains the numbers, and the order of the product's columns.
struct Recur : Op {
  using Op::Op;
  Array<const float> product = arg();
  Array<const int32_t> positions = arg(), query_starts = arg(), slots = arg(), table_starts = arg(), tables = arg();
  Array<const float> taps = arg(), tap_bias = arg(), rates = arg(), step_bias = arg(), skips = arg(), gains = arg();
  int heads = arg(), groups = arg(), keys = arg(), values = arg(), first_head = arg(), delta = arg(), gate_first = arg();
  int sigmoid_gate = arg();
  float least_step = arg(), most_step = arg();
  Array<float> states = arg(), mixed = arg(), out = arg(), squares = arg();

  const int channels = 2 * groups * keys + heads * values, runs = 2 * groups + heads;
  int parts = 1;  // tasks into which a sequence's convolution is divided

  int stages() const override { return 2; }

  int plan(int stage, int threads) override {
    const int sequences = query_starts.rows() - 1;
    parts = product.rows() > sequences || sequences < 4 * threads ? std::min(runs, 8 * threads) : 1;
    return sequences * (stage ? heads : parts);
  }

  void run(int stage, int task) override {
    if (stage) return advance(task % (query_starts.rows() - 1), task / (query_starts.rows() - 1));
    const int sequence = task % (query_starts.rows() - 1), part = task / (query_starts.rows() - 1);
    for (int r = query_starts[sequence]; r < query_starts[sequence + 1]; ++r) {
      if (!part) std::fill_n(squares.row(r), squares.cols, 0.f);
      for (int run = part_start(runs, parts, part); run < part_start(runs, parts, part + 1); ++run)
        convolve(sequence, r, run);
    }
  }

  // Returns the state that a sequence starts from, or null at position 0.
  const float* source(int sequence) const {
    return positions[query_starts[sequence]] ? states.row(tables[table_starts[sequence]]) : nullptr;
  }

  // A run is one head of queries, keys or values.
  void convolve(int sequence, int r, int run) const {
    alignas(64) static constexpr float NOTHING[MAX_HEAD] = {};
    const int start = std::min(run, 2 * groups) * keys + std::max(run - 2 * groups, 0) * values;
    const int size = run < 2 * groups ? keys : values, past = taps.capacity - 1;
    const int64_t tail = int64_t(heads) * keys * values + start;
    const float *inputs[MAX_TAPS], *before = source(sequence);
    for (int tap = 0; tap <= past; ++tap) {
      const int earlier = r - query_starts[sequence] + tap;  // among the state's rows, and then the chunk's
      inputs[tap] = earlier >= past ? product.row(r - past + tap) + start
                    : before        ? before + tail + earlier * channels
                                    : NOTHING;
    }
    float* result = mixed.row(r) + start;
    for (int i = 0; i < size; i += LANES) {
      Floats sum = load(tap_bias.data + start + i);
      for (int tap = 0; tap <= past; ++tap) sum = fma(load(inputs[tap] + i), load(taps.row(tap) + start + i), sum);
      store(result + i, silu(sum));
    }
    if (delta && run < 2 * groups) {  // normalize to length one, and scale queries down further
      const float scale = rms_scale(result, size, 1e-6f / size) / (run < groups ? size : std::sqrt(float(size)));
      for (int i = 0; i < size; i += LANES) store(result + i, load(result + i) * scale);
    }
    if (slots[r] >= 0)
      for (int tap = 0; tap < past; ++tap) std::copy_n(inputs[tap + 1], size, states.row(slots[r]) + tail + tap * channels);
  }

  void advance(int sequence, int head) const {
    int column = 0;
    for (; column + 4 * LANES <= values; column += 4 * LANES) scan<4>(sequence, head, column);
    for (; column < values; column += LANES) scan<1>(sequence, head, column);
    for (int r = query_starts[sequence]; r < query_starts[sequence + 1]; ++r) finish(r, head);
  }

  // A state's columns do not affect each other, so a strip of them stays in the L1 cache for all the rows.
  template <int WIDTH>
  void scan(int sequence, int head, int column) const {
    constexpr int STRIP = WIDTH * LANES;
    alignas(64) float own[MAX_HEAD * STRIP];
    const int64_t place = (int64_t(head) * values + column) * keys;
    const int group = head / (heads / groups), steps = channels + heads * values + head;
    const float* from = source(sequence) ? source(sequence) + place : (std::fill_n(own, keys * STRIP, 0.f), own);
    // What the next task is likely to read comes from memory meanwhile, spread over the passes.
    const int following = column + STRIP < values ? sequence : sequence + 1;
    const float* ahead = following + 1 < query_starts.rows() && source(following) ? source(following) : nullptr;
    ahead = ahead ? ahead + (following == sequence ? place + keys * STRIP : int64_t(head) * values * keys) : from;

    for (int r = query_starts[sequence]; r < query_starts[sequence + 1]; ++r) {
      const float *query = mixed.row(r) + group * keys, *key = query + groups * keys;
      const float* value = mixed.row(r) + 2 * groups * keys + head * values + column;
      const float step = std::clamp(softplus(product.row(r)[steps] + step_bias[head]), least_step, most_step);
      const Floats decay = splat(exp_of(-step * rates[head]));
      Floats change[WIDTH], sums[WIDTH] = {};
      if (delta) {
        for (int k = 0; k < keys; ++k) UNROLL for (int v = 0; v < WIDTH; ++v) {
          if (v * LANES % 32 == 0) prefetch(ahead + (k * STRIP + v * LANES) / 2);
          sums[v] = fma(load(from + k * STRIP + v * LANES), splat(key[k]), sums[v]);
        }
        const Floats divisor = sigmoid_divisor(splat(product.row(r)[steps + heads]));
        UNROLL for (int v = 0; v < WIDTH; ++v) change[v] = (load(value + v * LANES) - sums[v] * decay) / divisor;
      } else {
        UNROLL for (int v = 0; v < WIDTH; ++v) change[v] = load(value + v * LANES) * step;
      }

      float* to = slots[r] < 0 ? own : states.row(slots[r]) + place;
      UNROLL for (int v = 0; v < WIDTH; ++v) sums[v] = load(value + v * LANES) * skips[head];
      const int half = delta, pace = STRIP >> half;
      ahead += half * keys * pace;
      for (int k = 0; k < keys; ++k) {
        const Floats written = splat(key[k]), read = splat(query[k]);
        UNROLL for (int v = 0; v < WIDTH; ++v) {
          const int i = k * STRIP + v * LANES;
          if (v * LANES % 16 == 0) prefetch(ahead + k * pace + v * LANES / 2 * (2 - half));
          const Floats next = fma(written, change[v], load(from + i) * decay);
          store(to + i, next);
          sums[v] = fma(next, read, sums[v]);
        }
      }
      UNROLL for (int v = 0; v < WIDTH; ++v) store(out.row(r) + head * values + column + v * LANES, sums[v]);
      ahead = from = to;
    }
  }

  void finish(int r, int head) const {
    Floats total{};
    for (int i = head * values; i < (head + 1) * values; i += LANES) {
      const Floats plain = load(out.row(r) + i), gate = load(product.row(r) + channels + i);
      const Floats gated = sigmoid_gate ? plain / sigmoid_divisor(gate) : plain * silu(gate);
      total = gate_first ? fma(gated, gated, total) : fma(plain, plain, total);
      store(out.row(r) + i, gated * load(gains.data + i));
    }
    squares.row(r)[first_head + head] = lane_sum(total);
  }
};

template <class T>
struct NormalizeHeads : RowOp {
  using RowOp::RowOp;
  Array<const float> x = arg(), squares = arg();
  int values = arg(), first_head = arg(), together = arg();
  float eps = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return x.rows(); }

  void run_row(int r) override {
    float scale = 1;
    for (int start = 0, head = first_head; start < x.cols; start += values, ++head) {
      if (together && (!start || head % together == 0)) {
        float total = 0;
        for (int other = 0; other < together; ++other) total += squares.row(r)[head - head % together + other];
        scale = 1.f / std::sqrt(total / (together * values) + eps);
      }
      for (int i = start; i < start + values; i += LANES) store(out.row(r) + i, load(x.row(r) + i) * scale);
    }
  }
};
