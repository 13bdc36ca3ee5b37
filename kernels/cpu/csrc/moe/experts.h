// The grouped matrix products of a MoE layer: each pair of a token and an expert goes through that expert's MLP.
//
// Rows are read where they lie and results are written where they belong, so nothing is permuted. A
// cell of the pool is one expert: its gate_up panels, then its down projection's panels, then any biases
// of both, in the panels' order.
#pragma once
#include <vector>

#include "gate.h"

template <class T>
struct Experts : Op {
  using Op::Op;
  Array<const Act<T>> x = arg();
  Array<const int32_t> slots = arg(), cells = arg();
  int first_slot = arg();
  Array<const T> pool = arg();
  int inner_width = arg(), biased = arg(), gated = arg();  // an ungated expert's activation is `squared_relu`
  GateRule gate{arg};
  QuantFormat up_coding{arg}, down_coding{arg};
  Array<const Act<T>> factor = arg();  // `x`, or `x` quantized to int8
  // These have a piece for each column of `slots`. They are one buffer, unless the down projection takes int8.
  Array<Act<T>> inner = arg(), inner_factor = arg(), out = arg();

  enum Stage { SORT, UP, ROUND, DOWN };
  static constexpr int READ_COST = 3;  // reading a panel takes about as long as multiplying this many rows by it

  // A run of entries in `pairs` that have the same expert.
  struct Block {
    int own, first, rows;
    int64_t cost_before;
    int cost() const { return std::max(rows, READ_COST); }
  };
  const int top_k = slots.cols, width = x.cols;
  const int64_t up_panel = PANEL * up_coding.line_size<T>(width), down_panel = PANEL * down_coding.line_size<T>(inner_width);
  std::vector<int> pairs, ends;  // row * top_k + choice, by slot; and where each slot's pairs end
  std::vector<Block> blocks;
  int64_t total_cost = 0;
  int tasks = 0;

  int stages() const override { return 4; }

  // The routing is not known yet, so each task stands for an equal share of whatever the work will be.
  int plan(int stage, int threads) override {
    tasks = threads == 1 ? 1 : std::min<int64_t>(32 * threads, int64_t(slots.rows()) * top_k * panels(UP));
    return stage == SORT ? 1 : stage == ROUND ? down_coding.rounds() * std::min(tasks, slots.rows()) : tasks;
  }

  void run(int stage, int task) override {
    if (stage == SORT) return sort();
    if (stage == ROUND) return round_inner(task, std::min(tasks, slots.rows()));
    const int count = panels(stage);
    const int64_t begin = total_cost * count * task / tasks, end = total_cost * count * (task + 1) / tasks;
    for (const Block& block : blocks) {
      auto panel_at = [&](int64_t cost) {
        return std::clamp<int64_t>((cost - block.cost_before * count + block.cost() - 1) / block.cost(), 0, count);
      };
      if (block.cost_before * count >= end) break;
      if (begin < (block.cost_before + block.cost()) * count)
        stage == UP ? up(block, panel_at(begin), panel_at(end)) : down(block, panel_at(begin), panel_at(end));
    }
  }

  int panels(int stage) const { return ceil_div(stage == UP ? (gated ? 2 : 1) * inner_width : width, PANEL); }

  void each_pair(auto visit) const {
    for (int r = 0; r < slots.rows(); ++r)
      for (int j = 0; j < top_k; ++j)
        if (const int own = slots.row(r)[j] - first_slot; own >= 0 && own < cells.capacity && cells[own] >= 0)
          visit(own, r * top_k + j);
  }

  void sort() {
    ends.assign(cells.capacity, 0);
    each_pair([&](int own, int) { ++ends[own]; });
    blocks.clear(), total_cost = 0;
    int first = 0;
    for (int own = 0; own < cells.capacity; ++own) {
      const int rows = ends[own], parts = ceil_div(rows, Product<T>::MAX_ROWS);
      for (int i = 0; i < parts; ++i) {
        const int start = part_start(rows, parts, i);
        blocks.push_back({own, first + start, part_start(rows, parts, i + 1) - start, total_cost});
        total_cost += blocks.back().cost();
      }
      ends[own] = first, first += rows;
    }
    pairs.resize(first);
    each_pair([&](int own, int pair) { pairs[ends[own]++] = pair; });
  }

  // Returns what is added to a sorted pair's sums before the gate, if anything.
  virtual float* lift(int) const { return nullptr; }

  template <class V>
  V* piece(const Array<V>& of, int index) const {
    return of.row(index / top_k) + index % top_k * (of.cols / top_k);
  }

  const T* way_down(const Block& block) const { return pool.row(cells[block.own]) + panels(UP) * up_panel; }
  const T* biases(const Block& block) const { return way_down(block) + panels(DOWN) * down_panel; }

  void round_inner(int task, int count) const {
    for (size_t i = pairs.size() * task / count; i < pairs.size() * (task + 1) / count; ++i)
      round_row(piece(inner, i), inner_width, down_coding.step(), nullptr, nullptr, reinterpret_cast<uint8_t*>(piece(inner_factor, i)));
  }

  static INLINE void add(Product<T>& product, auto address_of_row) {
    for (int r = 0; r < product.rows; ++r)
      for (int i = 0; i < PANEL; i += LANES)
        store(product.sums[r] + i, load(product.sums[r] + i) + load(address_of_row(r) + i));
  }

  void up(const Block& block, int begin, int end) const {
    Product<T> product(up_coding, block.rows, width, [&](int r) { return factor.row(pairs[block.first + r] / top_k); });
    Act<T>* to[Product<T>::MAX_ROWS];
    for (int r = 0; r < block.rows; ++r) to[r] = piece(inner, block.first + r);
    const bool lifted = lift(block.first);
    for (int panel = begin; panel < end; ++panel) {
      product.multiply(pool.row(cells[block.own]) + panel * up_panel);
      if (biased) add(product, [&](int) { return biases(block) + panel * PANEL; });
      if (lifted) add(product, [&](int r) { return lift(block.first + r) + panel * PANEL; });
      for (int r = 0; r < block.rows; ++r) activate(product.sums[r], panel, to[r]);
    }
  }

  // Writes one panel's part of a pair's intermediate row, which is padded to whole panels.
  INLINE void activate(const float* sums, int panel, Act<T>* row) const {
    if (gated)
      for (int i = 0; i < PANEL / 2; i += LANES) store(row + panel * PANEL / 2 + i, gate(load(sums + i), load(sums + PANEL / 2 + i)));
    else
      for (int i = 0; i < PANEL; i += LANES) store(row + panel * PANEL + i, squared_relu(load(sums + i)));
  }

  void down(const Block& block, int begin, int end) const {
    Product<T> product(down_coding, block.rows, inner_width, [&](int r) { return piece(inner_factor, block.first + r); });
    Act<T>* to[Product<T>::MAX_ROWS];
    for (int r = 0; r < block.rows; ++r) to[r] = piece(out, pairs[block.first + r]);
    for (int panel = begin; panel < end; ++panel) {
      product.multiply(way_down(block) + panel * down_panel);
      if (biased) add(product, [&](int) { return biases(block) + (panels(UP) + panel) * PANEL; });
      for (int r = 0; r < block.rows; ++r)
        for (int i = 0; i < std::min(PANEL, width - panel * PANEL); i += LANES)
          store(to[r] + panel * PANEL + i, load(product.sums[r] + i));
    }
  }
};
