// The LoRA update of a product: x times A, then that times B. kernels/interface/lora.py defines the terms.
//
// Both factors are stored as strips of 16 outputs, each [words along the inputs][16].
#pragma once
#include <vector>

#include "moe/experts.h"

constexpr int STRIP = 16, MAX_RANK = 512, MAX_PARTS = 4;

template <class T>
struct LoraBatch {
  Array<const int32_t> rows;
  Array<const int64_t> table, addresses;
  int inputs, widths[MAX_PARTS];

  explicit LoraBatch(Arguments& arg)
      : rows(arg().operator Array<const int32_t>()),
        table(arg().operator Array<const int64_t>()),
        addresses(arg().operator Array<const int64_t>()),
        inputs(arg()),
        widths{arg(), arg(), arg(), arg()} {}
};

// One part of one adapter, for a tile of rows.
template <class T>
struct LowRank {
  static constexpr int STREAM_AHEAD = 1024;  // bytes

  const int inputs, outputs, width, rank, rows;  // `width` is `outputs` in whole strips
  const T* a;
  // The rows of x times A. Only a table that was trained whole has a rank above MAX_RANK, and needs the heap.
  alignas(64) Act<T> on_stack[TILE_ROWS * MAX_RANK];
  std::vector<Act<T>> on_heap = std::vector<Act<T>>(rank > MAX_RANK ? rows * rank : 0);
  Act<T>* const shrunk = rank > MAX_RANK ? on_heap.data() : on_stack;

  Act<T>* narrow(int r) const { return shrunk + r * rank; }

  LowRank(const LoraBatch<T>& lora, int slot, int part, int expert, int rows)
      : inputs(lora.inputs),
        outputs(lora.widths[part]),
        width(ceil_div(outputs, STRIP) * STRIP),
        rank(lora.table.row(slot)[2 * part + 1]),
        rows(rows),
        a(reinterpret_cast<const T*>(lora.addresses[slot]) + lora.table.row(slot)[2 * part] +
          int64_t(expert) * rank * (inputs + width)) {}

  void shrink(auto address_of_row) {
    multiply(address_of_row, a, inputs, rank, [&](int r, int column, Floats sum) { store(narrow(r) + column, sum); });
  }

  // Does what `shrink` does, for a row that is one at `input` and zero elsewhere.
  void pick(int r, int input) {
    constexpr int P = PER_WORD<T>;
    alignas(64) float picked[STRIP];
    for (int j = 0; j < rank; j += STRIP) {
      const bool own = input >= 0 && input < inputs;
      for (int i = 0; i < STRIP; ++i)
        picked[i] = own ? widen(a[int64_t(j) * inputs + (input / P * STRIP + i) * P + input % P]) : 0.f;
      for (int i = 0; i < STRIP; i += LANES) store(narrow(r) + j + i, load(picked + i));
    }
  }

  // Adds to the outputs at `address(row, column)`. What lies after them is another part's, and so another thread's.
  void expand(auto address) {
    if (!rank) return;
    multiply([&](int r) { return narrow(r); }, a + int64_t(rank) * inputs, rank, outputs,
             [&](int r, int column, Floats sum) {
               auto* to = address(r, column);
               if (column + LANES <= outputs) return store(to, load(to) + sum);
               if constexpr (std::is_same_v<decltype(to), float*>)  // an expert's width is in whole vectors
                 for (int i = 0; i < outputs - column; ++i) to[i] += sum[i];
             });
  }

 private:
  void multiply(auto address_of_row, const T* strips, int depth, int columns, auto finish) const {
    with_constant<TILE_ROWS>(rows, [&](auto height) {
      constexpr int ROWS = decltype(height)::value, VECTORS = std::min(tile_vectors(ROWS), STRIP / LANES);
      const Act<T>* left[ROWS];
      UNROLL for (int r = 0; r < ROWS; ++r) left[r] = address_of_row(r);
      const int words = depth / PER_WORD<T>;
      for (int column = 0; column < columns; column += VECTORS * LANES) {
        const Word* b = reinterpret_cast<const Word*>(strips) + int64_t(column / STRIP) * STRIP * words + column % STRIP;
        Tile<T, ROWS, VECTORS> tile;
        tile.clear();
        for (int at = 0; at < depth; at += PER_WORD<T>, b += STRIP) {
          prefetch(reinterpret_cast<const char*>(b) + STREAM_AHEAD);
          tile.step([&](int r) { return left[r] + at; }, [&](int v) { return b + v * LANES; });
        }
        UNROLL for (int r = 0; r < ROWS; ++r)
          UNROLL for (int v = 0; v < VECTORS; ++v) finish(r, column + v * LANES, tile.sums[r][v]);
      }
    });
  }
};

// Visits each tile of neighbours that have the same adapter.
void each_tile(int count, auto slot_of, auto visit) {
  for (int first = 0, end; first < count; first = end) {
    const int slot = slot_of(first);
    for (end = first + 1; end < std::min(count, first + TILE_ROWS) && slot_of(end) == slot;) ++end;
    if (slot >= 0) visit(slot, first, end - first);
  }
}

// The input is `x`, or else `tokens` from `first_token` on.
template <class T>
struct AddUpdates : Op {
  using Op::Op;
  Array<const Act<T>> x = arg();
  Array<const int32_t> tokens = arg();
  int first_token = arg();
  LoraBatch<T> lora{arg};
  int gated = arg();
  Array<float> out = arg();

  struct Task {
    int slot, part, first, rows;
  };
  std::vector<Task> tasks;

  int plan(int, int) override {
    tasks.clear();
    each_tile(out.rows(), [&](int r) { return lora.rows[r]; }, [&](int slot, int first, int rows) {
      for (int part = 0; part < MAX_PARTS; ++part)
        if (lora.table.row(slot)[2 * part + 1]) tasks.push_back({slot, part, first, rows});
    });
    return tasks.size();
  }

  void run(int, int index) override {
    const Task& task = tasks[index];
    LowRank<T> update(lora, task.slot, task.part, 0, task.rows);
    if (x.data) update.shrink([&](int r) { return x.row(task.first + r); });
    else
      for (int r = 0; r < task.rows; ++r) update.pick(r, tokens[task.first + r] - first_token);
    int start = 0;
    for (int part = 0; part < task.part; ++part) start += lora.widths[part];
    update.expand([&](int r, int column) {
      return out.row(task.first + r) + (gated ? in_panels(task.part, column) : start + column);
    });
  }
};

// `Experts` with LoRA: it adds a stage before the gate_up projection and one after the down projection.
template <class T>
struct AdaptedExperts : Experts<T> {
  using Plain = Experts<T>;
  using Plain::Plain, Plain::arg, Plain::pairs, Plain::top_k, Plain::piece;
  LoraBatch<T> gate_up{arg}, lowering{arg};
  Array<const int32_t> experts = arg();
  Array<float> lifts = arg();  // the LoRA update of gate_up for each pair, in sorted order

  enum Stage { SORT, LIFT, UP, ROUND, DOWN, LOWER };

  int stages() const override { return 6; }
  int plan(int stage, int threads) override { return Plain::plan(stage == SORT ? Plain::SORT : stage == ROUND ? Plain::ROUND : Plain::UP, threads); }

  void run(int stage, int task) override {
    if (stage == SORT) return Plain::run(Plain::SORT, task);
    if (stage != LIFT && stage != LOWER) return Plain::run(stage - UP + Plain::UP, task);
    for (size_t i = task; i < this->blocks.size(); i += this->tasks) {
      const auto& block = this->blocks[i];
      if (stage == LIFT)
        for (int r = 0; r < block.rows; ++r) std::fill_n(lift(block.first + r), this->panels(Plain::UP) * PANEL, 0.f);
      each_tile(block.rows, [&](int r) { return gate_up.rows[pairs[block.first + r] / top_k]; },
                [&](int slot, int first, int rows) {
                  stage == LIFT ? raise(slot, experts[block.own], block.first + first, rows)
                                : lower(slot, experts[block.own], block.first + first, rows);
                });
    }
  }

  float* lift(int index) const override { return piece(lifts, index); }

  void raise(int slot, int expert, int first, int rows) const {
    for (int part = 0; part < (this->gated ? 2 : 1); ++part) {
      LowRank<T> update(gate_up, slot, part, expert, rows);
      update.shrink([&](int r) { return this->x.row(pairs[first + r] / top_k); });
      update.expand([&](int r, int column) { return lift(first + r) + (this->gated ? in_panels(part, column) : column); });
    }
  }

  void lower(int slot, int expert, int first, int rows) const {
    LowRank<T> update(lowering, slot, 0, expert, rows);
    update.shrink([&](int r) { return piece(this->inner, first + r); });
    update.expand([&](int r, int column) { return piece(this->out, pairs[first + r]) + column; });
  }
};
