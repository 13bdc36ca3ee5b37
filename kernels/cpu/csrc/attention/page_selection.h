// Sparse attention's selection of pages, and attention over them. kernels/interface/long_context.py defines the terms.
#pragma once
#include <bit>

#include "attention/attention.h"
#include "attention/summary.h"

struct Lists {
  Array<const int32_t> lengths;
  Array<int32_t> pages;  // a row for each sparse token and KV head

  explicit Lists(Arguments& arg)
      : lengths(arg().operator Array<const int32_t>()), pages(arg().operator Array<int32_t>()) {}

  int length(int position) const { return lengths[position / PAGE + 1]; }
};

// Scores the candidates for one page list, which are the pages that are not always kept.
class Ballot {
 public:
  Ballot(const PageSelector& selector, int head, const int32_t* candidates, int count)
      : sieve_(selector), head_(head), pages_(candidates), count_(count), stride_(ceil_div(count * selector.units(), LANES) * LANES) {}

  // Returns a score for each candidate. `voters` is the scoring queries, [number][size].
  float* count(const float* voters, int number, float scale) {
    thread_local std::vector<float> room;
    room.resize(size_t(number + 1) * stride_);
    float *out = room.data(), *units = out + stride_;
    if (sieve_.picks == PageSelector::LOUDEST) with_constant<MAX_WINDOW>(number, [&](auto n) { gathered<n>(voters, units); });
    else
      for (int v = 0; v < number; ++v) {
        const float* voter = voters + v * sieve_.size;
        if (sieve_.picks == PageSelector::SIGNS) agreements(voter, units + v * stride_);
        else sieve_.merged == 1 ? products<PAGE>(voter, units + v * stride_) : products<4>(voter, units + v * stride_);
      }
    for (int v = 0; v < number; ++v) {
      float* own = units + v * stride_;
      if (sieve_.vote == PageSelector::MASS) soften(own, scale * LOG2E, v > 0, units);
      if (sieve_.vote == PageSelector::STANDARD) standardize(own, v > 0, units);
    }
    if (sieve_.vote == PageSelector::MASS) pool(units, out, [](auto a, auto b) { return a + b; });
    else pool(units, out, [](auto a, auto b) { return a > b ? a : b; });
    return out;
  }

 private:
  static constexpr int AHEAD = 12;  // pages

  void pool(const float* units, float* out, auto join) const {
    typedef float Four __attribute__((vector_size(16)));
    for (int page = 0, each = sieve_.units(); page < count_; ++page, units += each) {
      Four own = read<Four>(units);
      for (int i = 4; i < each; i += 4) own = join(own, read<Four>(units + i));
      const float score = join(join(own[0], own[1]), join(own[2], own[3]));
      out[page] = score == score ? score : INFINITY;
    }
  }

  INLINE const uint8_t* summary(int page) const {
    const uint8_t* ahead = first_ + pages_[std::min(page + AHEAD, count_ - 1)] * bytes_;
    for (int i = 0; i < bytes_; i += 64) __builtin_prefetch(ahead + i);
    return first_ + pages_[page] * bytes_;
  }

  template <int UNITS>
  void products(const float* voter, float* out) const {
    constexpr int RUN = 16, VECTORS = RUN / LANES;
    alignas(64) float spread[PAGE * MAX_HEAD + RUN];  // the query's value for each code
    const int codes = sieve_.channels * UNITS;
    std::fill_n(spread + codes, RUN, 0.f);
    for (int i = 0; i < codes; ++i)
      spread[i] = voter[sieve_.picks == PageSelector::CALIBRATED ? sieve_.calibrated.row(head_)[i / UNITS] : i / UNITS];
    for (int page = 0; page < count_; ++page, out += UNITS) {
      const uint8_t* own = summary(page);
      Floats sums[2][VECTORS] = {};
      auto add = [&](Floats* to, int i) {
        UNROLL for (int v = 0; v < VECTORS; ++v)
          to[v] = fma(load_int8(own + HEADER + i + v * LANES), load(spread + i + v * LANES), to[v]);
      };
      int i = 0;
      for (; i + RUN < codes; i += 2 * RUN) add(sums[0], i), add(sums[1], i + RUN);
      if (i < codes) add(sums[0], i);
      alignas(64) float lanes[RUN];
      UNROLL for (int v = 0; v < VECTORS; ++v) store(lanes + v * LANES, (sums[0][v] + sums[1][v]) * read<float>(own));
      for (int u = 0; u < UNITS; ++u)
        out[u] = UNITS == RUN ? lanes[u] : (lanes[u] + lanes[u + 4]) + (lanes[u + 8] + lanes[u + 12]);
    }
  }

  // Each page has its own channels. A SIMD lane holds one query's product with one unit.
  template <int VOTERS>
  void gathered(const float* voters, float* out) const {
    constexpr int UNITS = 8, VECTORS = ceil_div(VOTERS * UNITS, LANES), PARTS = ceil_div(UNITS, LANES);
    alignas(64) float spread[MAX_HEAD][VECTORS * LANES];
    for (int c = 0; c < sieve_.size; ++c)
      for (int v = 0; v < VECTORS * LANES / UNITS; ++v)
        std::fill_n(spread[c] + v * UNITS, UNITS, voters[std::min(v, VOTERS - 1) * sieve_.size + c]);
    const int channels = sieve_.channels, start = sieve_.codes_start();
    for (int page = 0; page < count_; ++page, out += UNITS) {
      const uint8_t* own = summary(page);
      Floats sums[VECTORS] = {};
      for (int c = 0; c < channels; ++c) {
        const uint64_t codes = read<uint64_t>(own + start + c * UNITS), twice[] = {codes, codes};
        UNROLL for (int v = 0; v < VECTORS; ++v) {
          const Floats units = load_int8(reinterpret_cast<const uint8_t*>(twice) + v % PARTS * LANES);
          sums[v] = fma(units, load(spread[own[HEADER + c]] + v * LANES), sums[v]);
        }
      }
      alignas(64) float scores[VECTORS * LANES];
      UNROLL for (int v = 0; v < VECTORS; ++v) store(scores + v * LANES, sums[v] * read<float>(own));
      UNROLL for (int v = 0; v < VOTERS; ++v) std::memcpy(out + v * stride_, scores + v * UNITS, UNITS * sizeof(float));
    }
  }

  void agreements(const float* voter, float* out) const {
    uint64_t bits[SIGN_BITS / 64] = {};
    for (int bit = 0; bit < SIGN_BITS; ++bit) {
      Floats sum{};
      for (int i = 0; i < sieve_.size; i += LANES) sum = fma(load(voter + i), load(sieve_.planes.row(bit) + i), sum);
      bits[bit / 64] |= uint64_t(lane_sum(sum) > 0) << bit % 64;
    }
    for (int page = 0; page < count_; ++page, out += PAGE) {
      const uint8_t* own = summary(page) + HEADER;
      int least = SIGN_BITS;
      UNROLL for (int token = 0; token < PAGE; ++token, own += SIGN_BITS / 8)
        least = std::min(least, std::popcount(read<uint64_t>(own) ^ bits[0]) + std::popcount(read<uint64_t>(own + 8) ^ bits[1]));
      std::fill_n(out, PAGE, float(SIGN_BITS - least));  // only the best counts
    }
  }

  void pad(float* scores, float with) const { std::fill(scores + count_ * sieve_.units(), scores + stride_, with); }

  // This function and the next write to `total`, or with `join` combine their result with what is there.
  void soften(float* scores, float gain, bool join, float* total) const {
    const int end = stride_;
    pad(scores, -INFINITY);
    Floats tops = splat(-INFINITY), sums{};
    for (int i = 0; i < end; i += LANES) tops = larger(tops, load(scores + i));
    const float top = lane_max(tops);
    for (int i = 0; i < end; i += LANES) {
      const Floats weights = exp2((load(scores + i) - top) * gain);
      store(scores + i, weights), sums += weights;
    }
    const float inverse = 1 / lane_sum(sums);
    for (int i = 0; i < end; i += LANES) store(total + i, load(scores + i) * inverse + (join ? load(total + i) : Floats{}));
  }

  void standardize(float* scores, bool join, float* total) const {
    const int units = count_ * sieve_.units(), end = stride_;
    Floats sums{}, squares{};
    pad(scores, 0);
    for (int i = 0; i < end; i += LANES) sums += load(scores + i);
    const float mean = lane_sum(sums) / units;
    pad(scores, mean);
    for (int i = 0; i < end; i += LANES) squares = fma(load(scores + i) - mean, load(scores + i) - mean, squares);
    const float inverse = 1 / std::max(std::sqrt(lane_sum(squares) / units), 1e-15f);
    for (int i = 0; i < end; i += LANES) {
      const Floats own = (load(scores + i) - mean) * inverse;
      store(total + i, join ? larger(load(total + i), own) : own);
    }
  }

  const PageSelector& sieve_;
  const int head_;
  const int32_t* pages_;
  const int count_, stride_;
  const uint8_t* const first_ = sieve_.of(0, head_);
  const int64_t bytes_ = sieve_.summaries.stride;
};

// Copies the `wanted` best pages in order of position, and may write one more. The earlier page wins a tie. It
// bisects the range of scores, and never branches on a score.
inline void copy_best(float* scores, const int32_t* pages, int count, int wanted, int32_t* out) {
  int32_t* ranks = reinterpret_cast<int32_t*>(scores);
  for (int i = 0; i < count; ++i) ranks[i] = ranks[i] < 0 ? -(ranks[i] & INT32_MAX) : ranks[i];
  auto reaching = [&](int32_t bar) {
    int number = 0;
    for (int i = 0; i < count; ++i) number += ranks[i] >= bar;
    return number;
  };
  int64_t bar = INT32_MIN;  // the highest score that enough pages reach
  for (int64_t step = int64_t(1) << 31; step; step /= 2)
    if (reaching(bar + step) >= wanted) bar += step;
  int equals = wanted - reaching(bar + 1);
  for (int i = 0; i < count; ++i) {
    equals -= ranks[i] == bar;
    *out = pages[i], out += (ranks[i] > bar) | ((ranks[i] == bar) & (equals >= 0));
  }
}

template <class T>
struct ChoosePages : Op {
  using Op::Op;
  PageSelector selector{arg};
  Array<const Act<T>> queries = arg();
  Array<Act<T>> notes = arg();
  int group = arg();
  float scale = arg();
  Lists lists{arg};
  Array<const int32_t> positions = arg(), places = arg(), query_starts = arg(), page_starts = arg(), page_ids = arg();

  struct Line {
    int row;
    const int32_t* table;
  };
  std::vector<Line> lines;

  int stages() const override { return 2; }

  int plan(int stage, int) override {
    if (stage) return lines.size() * selector.kv;
    lines.clear();
    for (int s = 0; s + 1 < query_starts.rows(); ++s)
      for (int r = query_starts[s]; r < query_starts[s + 1]; ++r)
        if (places[r] >= 0) lines.push_back({r, &page_ids[page_starts[s]]});
    return notes.data && queries.data && !lines.empty();
  }

  void run(int stage, int task) override {
    if (stage) return choose(task % lines.size(), task / lines.size());
    for (const Line& line : lines) std::copy_n(queries.row(line.row), queries.cols, notes.row(places[line.row]));
  }

  void choose(int line, int head) const {
    const auto [row, table] = lines[line];
    const int count = positions[row] / PAGE + 1, length = lists.length(positions[row]);
    int32_t* out = lists.pages.row(line * selector.kv + head);
    if (length == count) return void(std::copy_n(table, count, out));

    constexpr int KEPT = FIRST_PAGES + LATEST_PAGES;
    alignas(64) float voters[Attention<T>::MAX_QUERIES * MAX_HEAD];
    float* scores = Ballot(selector, head, table + FIRST_PAGES, count - KEPT).count(voters, gather(row, head, voters), scale);
    std::copy_n(table, FIRST_PAGES, out);
    copy_best(scores, table + FIRST_PAGES, count - KEPT, length - KEPT, out + FIRST_PAGES);
    std::copy_n(table + count - LATEST_PAGES, LATEST_PAGES, out + length - LATEST_PAGES);
  }

  // Returns the number of queries.
  int gather(int row, int head, float* voters) const {
    const int index = places[row] % PAGE, anchor = std::max(0, index - index % selector.every - selector.lag);
    const int size = selector.size, number = std::min(anchor + 1, selector.window);
    for (int v = 0; v < number; ++v) {
      const Act<T>* from = (notes.data ? notes.row(places[row] - index + anchor - v) : queries.row(row)) + head * group * size;
      if (selector.vote == PageSelector::STANDARD) {
        for (int i = 0; i < group * size; i += LANES) store(voters + i, load(from + i));
        return group;
      }
      for (int i = 0; i < size; i += LANES) {
        Floats sum{};
        for (int g = 0; g < group; ++g) sum += load(from + g * size + i);
        store(voters + v * size + i, sum / float(group));
      }
    }
    return number;
  }
};

// A list acts as a separate page table for each KV head, in which the row's position is earlier by the pages left out.
template <class T>
struct ListedAttention : Attention<T> {
  using Attention<T>::Attention, Attention<T>::arg;
  Lists lists{arg};
  Array<const int32_t> places = arg();

  bool claims_first() const override { return true; }

  void find_keys() override {
    Attention<T>::find_keys();
    for (int r = 0, line = 0; r < int(this->tables.size()); ++r)
      if (int& reach = this->reach[r]; places[r] >= 0) {
        this->tables[r] = {lists.pages.row(line++ * this->cache.heads()), lists.pages.stride};
        reach = (lists.length(reach) - 1) * PAGE + reach % PAGE;
      }
  }
};
