// The operations that undo a stored key's rotation: ReRoPE's attention, and reading KV to store it elsewhere.
#pragma once
#include "attention/attention.h"

// The inverse of `turn`, which applies RoPE. The cosines and sines may be scaled.
INLINE void inverse_rope(float& low, float& high, float cos, float sin) {
  const float gain = 1.f / (cos * cos + sin * sin), first = (low * cos + high * sin) * gain;
  high = (high * cos - low * sin) * gain, low = first;
}

// A split gives one result for its near keys, as usual, and one for the far keys, from a copy with RoPE undone.
template <class T>
struct RectifiedAttention : Attention<T> {
  using Plain = Attention<T>;
  using Plain::Plain, Plain::arg, Plain::size, Plain::group;
  Array<const Act<T>> far_queries = arg();
  Array<const float> angles = arg();  // for each page of positions, [cosines and then sines][tokens]
  int near = arg();

  void attend_split(Range rows, int split, int head, SplitPages next, const Act<T>* gathered, Partial* totals) const override {
    const int start = split * SPLIT;
    auto edge = [&](int r) { return std::clamp(this->reach[r] + 1 - near - start, 0, SPLIT); };
    int far_keys = 0, total = 0;
    for (int r = rows.begin; r < rows.end; ++r) far_keys = std::max(far_keys, edge(r));
    if (!far_keys) return Plain::attend_split(rows, split, head, next, gathered, totals);

    Range nears[Plain::MAX_QUERIES], fars[Plain::MAX_QUERIES];
    Partial both[Plain::MAX_QUERIES];  // joined first, so that a split has one result wherever it is folded
    alignas(64) Act<T> others[Plain::MAX_QUERIES * MAX_HEAD];
    bool any_near = false;
    for (int r = rows.begin; r < rows.end; ++r, total += group) {
      std::fill_n(fars + total, group, Range{0, edge(r)});
      std::fill_n(nears + total, group, Range{edge(r), std::min(this->reach[r] + 1 - start, SPLIT)});
      std::copy_n(far_queries.row(r) + head * group * size, group * size, others + total * size);
      any_near |= !nears[total].empty();
    }
    for (int q = 0; q < total; ++q) both[q].sum = 0;
    const SplitPages pages = this->pages_of(rows.end - 1, split, head);
    if (any_near) this->attend_ranges(pages, {}, total, nears, gathered, both);
    const Cache<Act<T>> copy = without_rope(pages, far_keys, split, next);
    this->attend_pages(copy, {Plain::IN_TURN, pages.count, 0}, {}, total, fars, others, both);
    for (int q = 0; q < total; ++q) totals[q].fold(both[q], size);
  }

  Cache<Act<T>> without_rope(SplitPages pages, int keys, int split, SplitPages next) const {
    constexpr int P = PER_WORD<Act<T>>;
    const Cache<Act<T>> copy = this->room();
    const int half = size / 2 * PAGE;
    alignas(64) float plain[2 * PAGE * MAX_HEAD];
    for (int page = 0; page * PAGE < keys; ++page) {
      const bool last = page + 1 >= pages.count;
      const float* ahead = last && next.count ? this->cache.scales(next.ids[0], next.head) : this->cache.scales(pages.ids[page + !last], pages.head);
      for (size_t i = 0; i < this->cache.head_stride() * sizeof(T); i += 64) prefetch(reinterpret_cast<const char*>(ahead) + i);
      const bool as_it_is = std::is_same_v<T, Act<T>> && !this->cache.kind;
      const int tokens = std::min(PAGE, keys - page * PAGE);
      this->cache.widen_page(pages.ids[page], pages.head, as_it_is ? 0 : tokens, plain);
      const float* own = angles.row(split * SPLIT_PAGES + page);
      for (int i = 0; i < half; i += LANES) {
        const Floats low = load(plain + i), high = load(plain + half + i), cos = load(own + i), sin = load(own + half + i);
        store(plain + i, fma(low, cos, high * sin)), store(plain + half + i, fma(high, cos, -low * sin));
      }
      narrow<P>(plain, size, PAGE, copy.keys(page, 0));
      if (as_it_is) std::memcpy(copy.values(page, 0), this->cache.values(pages.ids[page], pages.head), PAGE * size * sizeof(T));
      else narrow<P>(plain + PAGE * size, ceil_div(tokens, P) * P, size, copy.values(page, 0));
    }
    return copy;
  }

  // Converts float32 [depth][width] to the right operand of a `Tile`.
  template <int P>
  static INLINE void narrow(const float* from, int depth, int width, Act<T>* to) {
    if constexpr (P == 1) std::copy_n(from, depth * width, to);
    else
      for (int w = 0; w < depth / 2; ++w)
        for (int i = 0; i < width; i += LANES) {
          bf16 even[LANES], odd[LANES];
          store(even, load(from + 2 * w * width + i)), store(odd, load(from + (2 * w + 1) * width + i));
          const Words words = Words(load(even)) >> 16 | Words(load(odd));
          std::memcpy(to + 2 * (w * width + i), &words, sizeof words);
        }
  }
};

template <class T>
struct ReadBack : Op {
  using Op::Op;
  Array<const int32_t> slots = arg(), positions = arg();
  Array<const float> rotations = arg();
  Cache<T> cache{arg(), rotations.cols, arg()};
  Array<float> out = arg();

  static constexpr int RUN = 64;  // rows

  int plan(int, int) override { return ceil_div(slots.rows(), RUN); }

  void run(int, int task) override {
    const int size = cache.head_size, half = size / 2, end = std::min(slots.rows(), (task + 1) * RUN);
    alignas(64) float plain[2 * PAGE * MAX_HEAD];
    for (int head = 0; head < cache.heads(); ++head)
      for (int r = task * RUN, page = -1; r < end; ++r) {
        if (page != slots[r] / PAGE) cache.widen_page(page = slots[r] / PAGE, head, PAGE, plain);
        const int token = slots[r] % PAGE;
        const float* angles = rotations.row(positions[r]);
        float* key = out.row(r) + (1 + head) * size;
        if (!head) std::fill_n(out.row(r), size, 0.f);
        for (int i = 0; i < size; ++i) key[i] = plain[i * PAGE + token];
        for (int i = 0; i < half; ++i) inverse_rope(key[i], key[half + i], angles[i], angles[half + i]);
        std::copy_n(plain + (PAGE + token) * size, size, key + cache.heads() * size);
      }
  }
};
