// Matrix products with packed weights.
//
// A weight [outputs, inputs] is stored as panels of 32 outputs, each [words along the inputs][32].
// A gated weight's panel holds 16 gate outputs, then the 16 matching up outputs.
// Quantized lines are interleaved into panels in the same way, word by word.
#pragma once
#include "rounded.h"

constexpr int PANEL = 32;

// One task per panel, shared out as in `Linear`, so the thread that first touches a panel, and so
// places it on its NUMA node, is the one that will read it.
template <class T>
struct Pack : Op {
  using Op::Op;
  // The weight's rows, end to end. Each part but the last has whole half panels, and one that is absent has no rows.
  Array<const T> parts[3] = {arg(), arg(), arg()};
  Array<T> panels = arg();
  int gated = arg();

  int plan(int, int) override { return panels.rows(); }

  // New weights are packed between two steps, so this runs near the speed of a plain copy.
  void run(int, int panel) override {
    constexpr int HALF = PANEL / 2;
    const int words = parts[0].cols / PER_WORD<T>;
    const int outputs = parts[0].rows() + parts[1].rows() + parts[2].rows();
    for (int half = 0; half < 2; ++half) {
      int first = gated ? half * (outputs / 2) + panel * HALF : panel * PANEL + half * HALF;
      int part = 0;
      while (part < 2 && first >= parts[part].rows()) first -= parts[part++].rows();
      const Array<const T>& weight = parts[part];
      const int rows = std::clamp(weight.rows() - first, 0, HALF);
      Word* to = reinterpret_cast<Word*>(panels.row(panel)) + half * HALF;
      int w = 0;
      for (; rows == HALF && w + 4 <= words; w += 4) {
        const Word* from = reinterpret_cast<const Word*>(weight.row(first));
        for (int lane = 0; lane < HALF; lane += 4) {
          __builtin_prefetch(from + (HALF << (gated ? 0 : 1)) * words + w * HALF + lane * 4);  // of the next panel
          transpose(from + lane * words + w, words, to + w * PANEL + lane);
        }
      }
      for (; w < words; ++w)
        for (int lane = 0; lane < HALF; ++lane)
          to[w * PANEL + lane] = lane < rows ? read<Word>(weight.row(first + lane) + w * PER_WORD<T>) : 0;
    }
  }

  // Four words of each of four rows.
  static INLINE void transpose(const Word* from, int stride, Word* to) {
    typedef uint32_t Four __attribute__((vector_size(16)));
    Four v[4];
    UNROLL for (int i = 0; i < 4; ++i) v[i] = read<Four>(from + i * stride);
    UNROLL for (int round = 0; round < 2; ++round) {
      const Four a = v[0], b = v[1], c = v[2], d = v[3], low{0, 4, 1, 5}, high{2, 6, 3, 7};
      v[0] = __builtin_shuffle(a, c, low), v[1] = __builtin_shuffle(a, c, high);
      v[2] = __builtin_shuffle(b, d, low), v[3] = __builtin_shuffle(b, d, high);
    }
    UNROLL for (int i = 0; i < 4; ++i) std::memcpy(to + i * PANEL, &v[i], sizeof(Four));
  }
};

// Reads rows back out of the panels, so a tied embedding is stored once.
template <class T>
struct Embed : RowOp {
  using RowOp::RowOp;
  Array<const int32_t> tokens = arg();
  Array<const T> panels = arg();
  QuantFormat quant{arg};
  int first = arg(), count = arg();  // the range of token ids in this shard of the table
  float scale = arg();
  Array<float> out = arg();

  int rows() const override { return tokens.rows(); }

  void run_row(int r) override {
    constexpr int P = PER_WORD<T>;
    const int own = tokens[r] - first;
    if (own < 0 || own >= count) return std::fill(out.row(r), out.row(r) + out.cols, 0.f);
    if (quant.kind) {
      const SubnormalInputs mode;
      const Word* head = reinterpret_cast<const Word*>(panels.row(own / PANEL)) + own % PANEL / LANES * LANES;
      return quant.decode(head, PANEL, own % LANES, out.cols, scale, out.row(r));
    }
    const T* from = panels.row(own / PANEL) + own % PANEL * P;
    for (int i = 0; i < out.cols; ++i) out.row(r)[i] = widen(from[i / P * P * PANEL + i % P]) * scale;
  }
};

// Multiplies a block of rows, wherever each lies, by one panel after another. The rows are int8 if the format needs it.
template <class T>
struct Product {
  static constexpr int MAX_ROWS = 16 * TILE_ROWS;
  static constexpr int CHUNK_WORDS = 1024;   // 128 KiB of a panel stays in L2 while the rows pass
  static constexpr int STREAM_AHEAD = 2048;  // bytes
  static constexpr int CODES_AHEAD = 4096;   // bytes; enough to cover memory's latency at one core's bandwidth
  static constexpr int FP8_CHUNK = 128;      // inputs, which stay in L1 once they are expanded

  const QuantFormat& quant;
  const int rows, inputs;
  const Act<T>* left[MAX_ROWS];
  alignas(64) float sums[MAX_ROWS][PANEL];

  Product(const QuantFormat& quant, int rows, int inputs, auto address_of_row) : quant(quant), rows(rows), inputs(inputs) {
    for (int r = 0; r < rows; ++r) left[r] = address_of_row(r);
  }

  void multiply(const T* panel) {
    if (!quant.kind) return multiply_plain(panel);
    const Word* head = reinterpret_cast<const Word*>(panel);
    const int per_word = quant.nibbles() ? 8 : 4, size = quant.rounds() ? CHUNK_WORDS * per_word : FP8_CHUNK;
    for (int input = 0; input < inputs; input += size) {
      const Word* codes = head + int64_t(quant.head_words(inputs) + input / per_word) * PANEL;
      const CodedChunk chunk{quant, head, codes, input, std::min(input + size, inputs)};
      quant.rounds() ? multiply_rounded(chunk, (chunk.end - input) / per_word) : multiply_fp8(chunk);
    }
  }

  // This prefetches as `multiply_plain` does, and fast enough to cover the next panel's scales too.
  void multiply_rounded(const CodedChunk& chunk, int words) {
    const int tiles = ceil_div(rows, ROUNDED_ROWS), head = chunk.end == inputs ? quant.head_words(inputs) : 0;
    const int pace = ceil_div((words + head) * PANEL * sizeof(Word), words * tiles);
    const char* ahead = reinterpret_cast<const char*>(chunk.codes) + (tiles == 1 ? CODES_AHEAD : words * PANEL * sizeof(Word));
    for (int t = 0; t < tiles; ++t) {
      const int row = part_start(rows, tiles, t);
      run_rounded<PANEL>(part_start(rows, tiles, t + 1) - row, reinterpret_cast<const uint8_t* const*>(left + row), chunk,
                         sums[row], ahead + t * pace * words, pace);
    }
  }

  void multiply_fp8(const CodedChunk& chunk) {
    constexpr int P = PER_WORD<Act<T>>;
    alignas(64) Word expanded[FP8_CHUNK / P * PANEL];
    {
      const SubnormalInputs mode;
      expand(chunk, expanded);
    }
    const char* ahead = reinterpret_cast<const char*>(chunk.codes) + FP8_CHUNK * PANEL + STREAM_AHEAD;
    for (int t = 0, tiles = ceil_div(rows, TILE_ROWS), pace = PANEL * P / tiles; t < tiles; ++t) {
      const int row = part_start(rows, tiles, t), words = (chunk.end - chunk.begin) / P;
      with_constant<TILE_ROWS>(part_start(rows, tiles, t + 1) - row, [&](auto height) {
        Product<Act<T>>::template run_tile<height>(left + row, chunk.begin / P, expanded, words, sums[row],
                                                   ahead + t * pace * words, pace);
      });
    }
  }

  __attribute__((noinline)) static void expand(const CodedChunk& chunk, Word* to) {
    const Word* from = chunk.codes;
    for (int input = chunk.begin, group = input / chunk.quant.group; input < chunk.end; ++group) {
      Floats scales[PANEL / LANES];
      UNROLL for (int v = 0; v < PANEL / LANES; ++v)
        scales[v] = chunk.quant.scale_of(chunk.head + v * LANES, PANEL, group).scale * FP8_GAIN;
      for (const int end = std::min(chunk.end, (group + 1) * chunk.quant.group); input < end; input += 4) {
        const char* ahead = reinterpret_cast<const char*>(from) + STREAM_AHEAD;
        prefetch(ahead), prefetch(ahead + 64);
        UNROLL for (int v = 0; v < PANEL / LANES; ++v) {
          const Words codes = read<Words>(from + v * LANES);
          store_four<Act<T>>(to + v * LANES, PANEL, [&](int nth) { return from_fp8(codes, nth) * scales[v]; });
        }
        from += PANEL, to += 4 / PER_WORD<Act<T>> * PANEL;
      }
    }
  }

  void multiply_plain(const T* panel) {
    const int tiles = ceil_div(rows, TILE_ROWS), words = inputs / PER_WORD<T>;
    for (int word = 0; word < words; word += CHUNK_WORDS) {
      const int count = std::min(CHUNK_WORDS, words - word);
      const Word* chunk = reinterpret_cast<const Word*>(panel) + int64_t(word) * PANEL;
      // One tile streams the weights and fetches just ahead of itself. Several tiles each fetch a
      // part of the next chunk, so that memory works while they compute.
      const int pace = ceil_div(PANEL * sizeof(Word), tiles);
      const char* ahead = tiles == 1 ? reinterpret_cast<const char*>(chunk) + STREAM_AHEAD
                                     : reinterpret_cast<const char*>(chunk + count * PANEL);
      for (int t = 0; t < tiles; ++t) {
        const int row = part_start(rows, tiles, t);
        with_constant<TILE_ROWS>(part_start(rows, tiles, t + 1) - row, [&](auto height) {
          run_tile<height>(left + row, word, chunk, count, sums[row], ahead + t * pace * count, pace);
        });
      }
    }
  }

  template <int ROWS>
  __attribute__((noinline)) static void run_tile(const Act<T>* const* left, int64_t first_word, const Word* chunk,
                                                 int words, float* sums, const char* ahead, int64_t pace) {
    constexpr int VECTORS = std::min(tile_vectors(ROWS), PANEL / LANES), PASSES = PANEL / (VECTORS * LANES);
    pace = ceil_div(pace, PASSES);
    const Act<T>* a[ROWS];
    UNROLL for (int r = 0; r < ROWS; ++r) a[r] = left[r];
    for (int column = 0; column < PANEL; column += VECTORS * LANES) {
      Tile<T, ROWS, VECTORS> tile;
      first_word ? tile.load_from(sums + column, PANEL) : tile.clear();
      int64_t at = first_word * PER_WORD<T>;
      for (const Word *b = chunk + column, *end = b + words * PANEL; b != end; b += PANEL, at += PER_WORD<T>) {
        prefetch(ahead);
        if (PASSES == 1 && pace > 64) prefetch(ahead + 64);
        ahead += pace;
        tile.step([&](int r) { return a[r] + at; }, [&](int v) { return b + v * LANES; });
      }
      tile.store_to(sums + column, PANEL);
    }
  }
};

// Quantizes activations to int8 for a product. The result is typed as an activation only so that both share code.
template <class T>
struct RoundRows : RowOp {
  using RowOp::RowOp;
  Array<const Act<T>> x = arg();
  int step = arg();
  Array<const int32_t> order = arg();
  Array<const float> gains = arg();
  Array<Act<T>> out = arg();

  int rows() const override { return x.rows(); }
  void run_row(int r) override { round_row(x.row(r), x.cols, step, order.data, gains.data, reinterpret_cast<uint8_t*>(out.row(r))); }
};

// With BY_HEAD, each run of panels has its own run of the inputs, and the result is an activation.
enum class Finish { STORE, ADD, GATE, BY_HEAD };

// `out`'s rows are padded to whole panels.
template <class T, Finish FINISH>
struct Linear : Op {
  using Op::Op;
  Array<const Act<T>> x = arg();
  Array<const T> panels = arg();
  QuantFormat quant{arg};
  Array<const float> bias = arg();  // in the panels' order
  int inputs = arg();
  Array<std::conditional_t<FINISH == Finish::GATE || FINISH == Finish::BY_HEAD, Act<T>, float>> out = arg();

  int blocks = 0;

  int plan(int, int) override {
    blocks = ceil_div(x.rows(), Product<T>::MAX_ROWS);
    return blocks * panels.rows();
  }

  void attempt(int, int task, Claim& claim) override {
    const int block = task / panels.rows(), panel = task % panels.rows();
    const int first = part_start(x.rows(), blocks, block), rows = part_start(x.rows(), blocks, block + 1) - first;
    const int head = FINISH == Finish::BY_HEAD ? panel / (panels.rows() / (x.cols / inputs)) : 0;
    Product<T> product(quant, rows, inputs, [&](int r) { return x.row(first + r) + head * inputs; });
    product.multiply(panels.row(panel));
    if (!claim.win()) return;
    for (int r = 0; r < rows; ++r) finish(product.sums[r], panel, first + r);
  }

  INLINE void finish(const float* sums, int panel, int r) const {
    auto value = [&](int i) { return bias.data ? load(sums + i) + load(&bias[panel * PANEL + i]) : load(sums + i); };
    constexpr int WIDTH = FINISH == Finish::GATE ? PANEL / 2 : PANEL;
    auto* to = out.row(r) + panel * WIDTH;
    for (int i = 0; i < WIDTH; i += LANES) {
      if constexpr (FINISH == Finish::GATE) {
        store(to + i, silu(value(i)) * value(i + WIDTH));
      } else if constexpr (FINISH == Finish::ADD) {
        store(to + i, load(to + i) + value(i));
      } else {
        store(to + i, value(i));
      }
    }
  }
};
