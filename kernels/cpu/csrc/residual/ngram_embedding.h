// Qwen 4's n-gram embedding. kernels/interface/ngram_embedding.py has the formulas.
//
// Both operations save states in a last stage of their own, since a state may be saved over the one that was read.
#pragma once
#include "norm.h"

// Finds the rows of a step's input that came before a token: in the step, or else in its sequence's state.
struct History {
  Array<const int32_t> positions, query_starts, slots, table_starts, tables;
  Array<float> states;

  explicit History(Arguments& arg)
      : positions(arg()), query_starts(arg()), slots(arg()), table_starts(arg()), tables(arg()), states(arg()) {}

  int sequences() const { return query_starts.rows() - 1; }
  int sequence_of(int r) const { return std::upper_bound(query_starts.data, query_starts.data + sequences(), r) - query_starts.data - 1; }

  // Returns one number of the row of `x` that lies `back` tokens before row `r`, or several as `fetch` reads them.
  // A state holds the latest `length` rows. Those before position 0 are zeros.
  template <class X>
  INLINE auto earlier(const Array<X>& x, int length, int sequence, int r, int back, int column, auto fetch) const {
    const int in_step = r - back - query_starts[sequence];
    if (in_step >= 0) return fetch(x.row(r - back) + column);
    if (back > positions[r]) return decltype(fetch(x.data)){};
    return fetch(states.row(tables[table_starts[sequence]]) + (length + in_step) * x.cols + column);
  }

  // The oldest row is written first, so a state can move up within its own page.
  template <class X>
  void save(const Array<X>& x, int length, int sequence) const {
    for (int r = query_starts[sequence]; r < query_starts[sequence + 1]; ++r)
      for (int row = 0; slots[r] >= 0 && row < length; ++row)
        for (int i = 0; i < x.cols; ++i)
          states.row(slots[r])[row * x.cols + i] = earlier(x, length, sequence, r, length - 1 - row, i, [](auto* p) { return float(*p); });
  }
};

template <class T>
struct LookupNgrams : Op {
  using Op::Op;
  Array<const int32_t> tokens = arg();
  History history{arg};
  Array<const uint8_t> table = arg();  // whose strides count numbers: FP8 if there are `scales`, and otherwise T
  Array<const float> scales = arg();
  int first_row = arg();
  Array<const int64_t> multipliers = arg(), head_sizes = arg(), head_offsets = arg();
  int eos_token = arg(), image_token = arg();
  Array<float> out = arg();

  static constexpr int IMAGE_PLACEHOLDER_TOKEN = 1 << 30;  // repeated from kernels/batch.py
  const int length = multipliers.capacity - 1, heads_per_ngram = head_sizes.capacity / length;

  int stages() const override { return 2; }
  int plan(int stage, int) override { return stage ? history.sequences() : out.rows(); }
  void run(int stage, int task) override { stage ? history.save(tokens, length, task) : lookup(task); }

  void lookup(int r) const {
    const int sequence = history.sequence_of(r);
    uint64_t mixed = 0;
    bool is_cut = false;
    for (int back = 0; back <= length; ++back) {
      const int token = history.earlier(tokens, length, sequence, r, back, 0, [](auto* p) { return int(*p); });
      is_cut |= back && (back > history.positions[r] || token == eos_token);
      mixed ^= uint64_t(is_cut ? eos_token : token == IMAGE_PLACEHOLDER_TOKEN ? image_token : token) * multipliers[back];
      for (int head = (back - 1) * heads_per_ngram; back && head < back * heads_per_ngram; ++head)
        read_row(int64_t(mixed % head_sizes[head]) + head_offsets[head] - first_row, out.row(r) + head * table.cols);
    }
  }

  void read_row(int64_t row, float* to) const {
    if (row < 0 || row >= table.capacity) std::fill_n(to, table.cols, 0.f);
    else if (scales.data) std::transform(table.row(row), table.row(row + 1), to, [&](uint8_t code) { return fp8_level(code) * scales[row]; });
    else std::transform(numbers(row), numbers(row + 1), to, [](T x) { return widen(x); });
  }

  const T* numbers(int64_t row) const { return reinterpret_cast<const T*>(table.data) + row * table.stride; }

  static float fp8_level(uint8_t code) {
    const int exponent = code >> 3 & 15, mantissa = code & 7;
    const float magnitude = (exponent ? (8 + mantissa) << exponent : 2 * mantissa) * 0x1p-10f;
    return code & 128 ? -magnitude : magnitude;
  }
};

struct AddNgramValues : Op {
  using Op::Op;
  Array<float> streams = arg();
  Array<const float> product = arg();
  History history{arg};
  Array<const float> key_norm = arg(), query_norm = arg(), conv_norm = arg();
  float eps = arg();
  Array<const float> taps = arg();
  int dilation = arg();
  Array<float> normed = arg();

  const int size = product.cols - streams.cols, length = (taps.capacity - 1) * dilation;

  int stages() const override { return 3; }
  int plan(int stage, int) override { return stage == 2 ? history.sequences() : streams.rows(); }

  void run(int stage, int task) override {
    if (stage == 2) return history.save(normed, length, task);
    if (stage == 1) return convolve(task);
    for (int start = 0; start < streams.cols; start += size) add_gated_value(task, start);
  }

  void add_gated_value(int r, int start) const {
    const float *key = product.row(r) + start, *value = product.row(r) + streams.cols;
    float *stream = streams.row(r) + start, *gated = normed.row(r) + start;
    Floats sum{};
    for (int i = 0; i < size; i += LANES)
      sum = fma(load(key + i) * load(key_norm.data + start + i), load(stream + i) * load(query_norm.data + start + i), sum);
    const float score = lane_sum(sum) * rms_scale(key, size, eps) * rms_scale(stream, size, eps) / std::sqrt(float(size));
    const float root = score == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(score), 1e-6f)), score);
    const Floats divisor = sigmoid_divisor(splat(root));
    for (int i = 0; i < size; i += LANES) {
      store(gated + i, load(value + i) / divisor);
      store(stream + i, load(stream + i) + load(gated + i));
    }
    rms_norm(gated, conv_norm.data + start, size, eps, gated);
  }

  void convolve(int r) const {
    const int sequence = history.sequence_of(r);
    for (int i = 0; i < streams.cols; i += LANES) {
      Floats sum{};
      for (int tap = 0; tap < taps.capacity; ++tap) {
        const Floats input = history.earlier(normed, length, sequence, r, length - tap * dilation, i, [](const float* p) { return load(p); });
        sum = fma(input, load(taps.row(tap) + i), sum);
      }
      store(streams.row(r) + i, load(streams.row(r) + i) + silu(sum));
    }
  }
};
