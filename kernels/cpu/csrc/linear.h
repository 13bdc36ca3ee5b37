// Products with packed weights.
//
// A weight [outputs, inputs] is stored as panels of 32 outputs, each [words along the inputs][32].
// A gated weight's panel holds 16 gate outputs, then the 16 matching up outputs.
#pragma once
#include "op.h"
#include "tile.h"

constexpr int PANEL = 32;

// One task per panel, shared out as in `Linear`, so the thread that first touches a panel, and so
// places it on its NUMA node, is the one that will read it.
template <class T>
struct Pack : Op {
  using Op::Op;
  Array<const T> weight = arg();
  Array<T> panels = arg();
  int gated = arg();

  int plan(int, int) override { return panels.rows(); }

  void run(int, int panel) override {
    Word* to = reinterpret_cast<Word*>(panels.row(panel));
    for (int lane = 0; lane < PANEL; ++lane) {
      constexpr int HALF = PANEL / 2;
      const int output = gated ? lane / HALF * (weight.rows() / 2) + panel * HALF + lane % HALF : panel * PANEL + lane;
      for (int w = 0; w < weight.cols / PER_WORD<T>; ++w)
        to[w * PANEL + lane] = output < weight.rows() ? read<Word>(weight.row(output) + w * PER_WORD<T>) : 0;
    }
  }
};

// Reads rows back out of the panels, so a tied embedding is stored once.
template <class T>
struct Embed : RowOp {
  using RowOp::RowOp;
  Array<const int32_t> tokens = arg();
  Array<const T> panels = arg();
  Array<float> out = arg();

  int rows() const override { return tokens.rows(); }

  void run_row(int r) override {
    constexpr int P = PER_WORD<T>;
    const T* from = panels.row(tokens[r] / PANEL) + tokens[r] % PANEL * P;
    for (int i = 0; i < out.cols; ++i) out.row(r)[i] = widen(from[i / P * P * PANEL + i % P]);
  }
};

enum class Finish { STORE, ADD, GATE };

// `out`'s rows are padded to whole panels.
template <class T, Finish FINISH>
struct Linear : Op {
  using Op::Op;
  Array<const Act<T>> x = arg();
  Array<const T> panels = arg();
  Array<const float> bias = arg();  // in the panels' order
  Array<std::conditional_t<FINISH == Finish::GATE, Act<T>, float>> out = arg();

  static constexpr int BLOCK_ROWS = 16 * TILE_ROWS;
  static constexpr int CHUNK_WORDS = 1024;  // 128 KiB of a panel stays in L2 while a block's rows pass
  static constexpr int STREAM_AHEAD = 2048;  // bytes
  int blocks = 0;

  int plan(int, int) override {
    blocks = ceil_div(x.rows(), BLOCK_ROWS);
    return blocks * panels.rows();
  }

  void run(int, int task) override {
    const int block = task / panels.rows(), panel = task % panels.rows();
    const int first = part_start(x.rows(), blocks, block), rows = part_start(x.rows(), blocks, block + 1) - first;
    const int words = x.cols / PER_WORD<T>, tiles = ceil_div(rows, TILE_ROWS);
    alignas(64) float sums[BLOCK_ROWS][PANEL];

    for (int word = 0; word < words; word += CHUNK_WORDS) {
      const int count = std::min(CHUNK_WORDS, words - word);
      const Word* chunk = reinterpret_cast<const Word*>(panels.row(panel)) + int64_t(word) * PANEL;
      // One tile streams the weights and fetches just ahead of itself. Several tiles each fetch a
      // part of the next chunk, so that memory works while they compute.
      const int pace = ceil_div(PANEL * sizeof(Word), tiles);
      const char* ahead = tiles == 1 ? reinterpret_cast<const char*>(chunk) + STREAM_AHEAD
                                     : reinterpret_cast<const char*>(chunk + count * PANEL);
      for (int t = 0; t < tiles; ++t) {
        const int row = part_start(rows, tiles, t);
        with_constant<TILE_ROWS>(part_start(rows, tiles, t + 1) - row, [&](auto height) {
          multiply<height>(x.row(first + row) + word * PER_WORD<T>, x.stride, chunk, count, sums[row], word > 0,
                           ahead + t * pace * count, pace);
        });
      }
    }
    for (int r = 0; r < rows; ++r) finish(sums[r], panel, first + r);
  }

  template <int ROWS>
  __attribute__((noinline)) static void multiply(const Act<T>* left, int64_t stride, const Word* chunk, int words,
                                                 float* sums, bool resume, const char* ahead, int64_t pace) {
    constexpr int VECTORS = std::min(tile_vectors(ROWS), PANEL / LANES), PASSES = PANEL / (VECTORS * LANES);
    pace = ceil_div(pace, PASSES);
    for (int column = 0; column < PANEL; column += VECTORS * LANES) {
      Tile<T, ROWS, VECTORS> tile;
      resume ? tile.load_from(sums + column, PANEL) : tile.clear();
      const Act<T>* a = left;
      for (const Word *b = chunk + column, *end = b + words * PANEL; b != end; b += PANEL, a += PER_WORD<T>) {
        prefetch(ahead);
        if (PASSES == 1 && pace > 64) prefetch(ahead + 64);
        ahead += pace;
        tile.step(a, stride, [&](int v) { return b + v * LANES; });
      }
      tile.store_to(sums + column, PANEL);
    }
  }

  INLINE void finish(const float* sums, int panel, int r) const {
    auto value = [&](int i) { return bias.data ? load(sums + i) + load(&bias[panel * PANEL + i]) : load(sums + i); };
    constexpr int WIDTH = FINISH == Finish::GATE ? PANEL / 2 : PANEL;
    auto* to = out.row(r) + panel * WIDTH;
    for (int i = 0; i < WIDTH; i += LANES) {
      if constexpr (FINISH == Finish::GATE) {
        const Floats gate = value(i);
        store(to + i, gate / (1.f + exp2(larger(splat(-80.f), gate) * -LOG2E)) * value(i + WIDTH));
      } else if constexpr (FINISH == Finish::ADD) {
        store(to + i, load(to + i) + value(i));
      } else {
        store(to + i, value(i));
      }
    }
  }
};
