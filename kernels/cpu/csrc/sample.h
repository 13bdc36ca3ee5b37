// Samples a token from a row of logits, and computes logprobs.
// reference/sampling.py is the specification; this finds the same token without sorting.
#pragma once
#include <cfloat>
#include <queue>

#include "op.h"
#include "simd.h"

// Returns the noise bits of one token, or of a vector of them.
template <class U>
INLINE U noise_bits(U token, uint64_t key) {
  auto mix = [](U x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
  };
  return mix(mix(token + uint32_t(key)) ^ uint32_t(key >> 32));
}

struct Logits {
  const float* x;
  int size;

  // Visits each vector and its first index. Lanes past the end hold -inf.
  INLINE void scan(auto visit) const {
    int i = 0;
    for (; i + LANES <= size; i += LANES) visit(load(x + i), i);
    if (i == size) return;
    Floats tail = splat(-INFINITY);
    std::memcpy(&tail, x + i, (size - i) * sizeof(float));
    visit(tail, i);
  }

  // Returns the largest logit, or NaN if any logit is NaN.
  float max() const {
    Floats tops = splat(-INFINITY), flaws{};
    scan([&](Floats v, int) { tops = larger(tops, v), flaws = v != v ? v : flaws; });
    return lane_max(tops) + lane_sum(flaws);
  }

  int find(float top) const {
    const Floats just_below = splat(std::min(std::nextafter(top, -INFINITY), top - FLT_MIN));
    int i = 0;
    while (i + LANES <= size && !any_above(load(x + i), just_below)) i += LANES;
    return std::find(x + i, x + size, top) - x;
  }

  float kth_largest(int k) const {
    std::priority_queue<float, std::vector<float>, std::greater<>> kept({}, std::vector<float>(k, -FLT_MAX));
    scan([&](Floats v, int) {
      if (!any_above(v, splat(kept.top()))) return;
      for (int lane = 0; lane < LANES; ++lane)
        if (v[lane] > kept.top()) kept.pop(), kept.push(v[lane]);
    });
    return kept.top();
  }

  // Finds the `count` most likely tokens, best first. The lower id wins a tie.
  void best_ids(int count, int32_t* best) const {
    int held = 0;
    scan([&](Floats v, int first) {
      if (held == count && !(count && any_above(v, splat(x[best[count - 1]])))) return;
      for (int token = first; token < std::min(first + LANES, size); ++token) {
        if (held == count && !(x[token] > x[best[count - 1]])) continue;
        int place = held < count ? held++ : count - 1;
        for (; place && x[token] > x[best[place - 1]]; --place) best[place] = best[place - 1];
        best[place] = token;
      }
    });
  }

  // The sum of exp((logit - top) / temperature) over the logits at or above `floor`.
  float mass(float top, float temperature, float floor) const {
    Floats sums{};
    const float scale = LOG2E / temperature;
    scan([&](Floats v, int) { sums += v < floor ? Floats{} : exp2((v - top) * scale); });
    return lane_sum(sums);
  }

  // The token at or above `floor` with the highest noisy score. A cheap upper bound on the noise
  // rules out nearly every vector, so only a few dozen tokens need a logarithm.
  int race(int favourite, float temperature, float floor, uint64_t key) const {
    const float top = x[favourite], inverse = 1.f / temperature;
    auto score = [&](int token) {
      const double uniform = (noise_bits(uint32_t(token), key) + 0.5) * 0x1p-32;
      return (double(x[token]) - top) / temperature - std::log(-std::log1p(-uniform));
    };
    int winner = favourite;
    double best = score(favourite);
    scan([&](Floats v, int first) {
      // The noise is at most -ln(uniform), and a float's bits, read as an integer, are at most its log2.
      const Floats uniform = __builtin_convertvector(Ints(noise_bits(Words(lane_numbers() + first), key) >> 1), Floats);
      const Floats most_noise = fma(__builtin_convertvector(Ints(uniform), Floats), splat(-LN2 * 0x1p-23f),
                                    splat((127 + 31) * LN2 + 0.01f));
      const Floats bound = v < floor ? splat(-INFINITY) : fma(v - top, splat(inverse), most_noise);
      if (!any_above(bound, splat(best))) return;
      for (int lane = 0; lane < LANES; ++lane)
        if (bound[lane] > best)
          if (const double s = score(first + lane); s > best) best = s, winner = first + lane;
    });
    return winner;
  }
};

struct Sample : RowOp {
  using RowOp::RowOp;
  Array<const float> logits = arg(), settings = arg();
  Array<const uint64_t> keys = arg();
  Array<int32_t> out = arg();

  int rows() const override { return logits.rows(); }

  void run_row(int r) override {
    const float* s = settings.row(r);
    out[r] = choose({logits.row(r), logits.cols}, s[0], int(s[1]), s[2], s[3], keys[r]);
  }

  static int choose(Logits row, float temperature, int top_k, float top_p, float min_p, uint64_t key) {
    const float top = row.max();
    if (!std::isfinite(top)) return -1;
    const int favourite = row.find(top);
    if (temperature == 0) return favourite;

    float floor = top_k > 0 && top_k < row.size ? row.kth_largest(top_k) : -FLT_MAX;
    const float nucleus = top_p < 1 ? top_p * row.mass(top, temperature, floor) : 0;
    if (min_p > 0) floor = std::max(floor, top + temperature * std::log(min_p));
    // A winner that lies in the nucleus also wins among the nucleus alone. One that does not rules
    // out itself and all below it.
    for (;;) {
      const int token = row.race(favourite, temperature, floor, key);
      if (top_p >= 1 || row.x[token] == top) return token;
      floor = std::max(std::nextafter(row.x[token], INFINITY), row.x[token] + FLT_MIN);
      if (row.mass(top, temperature, floor) < nucleus) return token;
    }
  }
};

struct Score : RowOp {
  using RowOp::RowOp;
  Array<const float> logits = arg();
  Array<const int32_t> tokens = arg();
  Array<float> logprobs = arg();
  Array<int32_t> ids = arg();

  int rows() const override { return logits.rows(); }

  void run_row(int r) override {
    const Logits row{logits.row(r), logits.cols};
    const float own = row.x[tokens[r]], top = row.max();
    const float normaliser = top + std::log(double(row.mass(top, 1.f, -FLT_MAX)));
    Floats above{};
    row.scan([&](Floats v, int) { above += v > own ? splat(1.f) : Floats{}; });
    logprobs[r] = own - normaliser;
    ids[r] = int(lane_sum(above)) + 1;

    int32_t* best = ids.row(r) + 1;
    row.best_ids(ids.cols - 1, best);
    for (int i = 1; i < ids.cols; ++i) logprobs.row(r)[i] = row.x[best[i - 1]] - normaliser;
  }
};

// Fills in the tokens that were still being sampled when the step was scheduled.
struct Feed : Op {
  using Op::Op;
  Array<const int32_t> tokens = arg(), sampled = arg();
  Array<int32_t> out = arg();

  int plan(int, int) override { return 1; }
  void run(int, int) override {
    for (int r = 0; r < tokens.rows(); ++r) out[r] = tokens[r] < 0 ? std::max(sampled[-1 - tokens[r]], 0) : tokens[r];
  }
};

struct Forbid : RowOp {
  using RowOp::RowOp;
  Array<float> logits = arg();
  Array<const int32_t> chosen = arg();
  Array<const uint8_t> masks = arg();

  int rows() const override { return chosen.rows(); }

  void run_row(int r) override {
    float* row = logits.row(chosen[r]);
    const uint8_t* mask = masks.row(r);
    int i = 0;
    for (; i + 16 <= logits.cols; i += 16)
      UNROLL for (int v = 0; v < 16; v += LANES) {
        const Ints bits = (read<uint16_t>(mask + i / 8) + Ints{}) >> (lane_numbers() + v) & 1;
        store(row + i + v, bits ? load(row + i + v) : splat(-INFINITY));
      }
    for (; i < logits.cols; ++i)
      if (!(mask[i / 8] >> i % 8 & 1)) row[i] = -INFINITY;
  }
};
