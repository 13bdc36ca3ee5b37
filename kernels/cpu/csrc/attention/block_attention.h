// Block-sparse attention: an indexer chooses blocks of keys, and a token attends to those and to its latest keys.
//
// The index cache has a row for each slot. kernels/interface/block_attention.py says what a row holds.
#pragma once
#include <numeric>

#include "attention/attention.h"

constexpr int MAX_INDEX_HEAD = 256;

// Mirrors `BlockSelection` in kernels/interface/shapes.py.
struct BlockSelection {
  int heads, size, rotary_dim, block_size, top_blocks, local_keys, pools_keys;

  explicit BlockSelection(Arguments& arg)
      : heads(arg()), size(arg()), rotary_dim(arg()), block_size(arg()), top_blocks(arg()), local_keys(arg()), pools_keys(arg()) {}

  int lists() const { return pools_keys ? 1 : heads; }
  int candidates(int position) const { return std::max(position + 1 - local_keys, 0) / block_size; }
  int skipped_keys(int position) const { return std::max(candidates(position) - top_blocks, 0) * block_size; }
};

// The first stage stores each token's row, and the second pools the blocks that are now complete.
template <class T>
struct StoreIndexKeys : Op {
  using Op::Op;
  Array<const float> qk = arg();
  Array<const int32_t> positions = arg(), slots = arg();
  Array<const float> rotations = arg(), q_norm = arg(), k_norm = arg();
  float eps = arg();
  BlockSelection selection{arg};
  Array<T> cache = arg();
  Array<Act<T>> queries = arg();

  const int size = selection.size, pairs = selection.rotary_dim / 2;

  int stages() const override { return selection.pools_keys ? 2 : 1; }
  int plan(int, int) override { return qk.rows(); }
  void run(int stage, int r) override { stage ? pool(slots[r]) : store_row(r); }

  template <class Out>
  INLINE void normalize_and_rotate(const float* x, const float* norm, const float* cos, const float* sin, Out* out) const {
    alignas(64) float normed[MAX_INDEX_HEAD];
    rms_norm(x, norm, size, eps, normed);
    for (int i = 0; i < pairs; ++i) {
      const float low = normed[i], high = normed[pairs + i];
      normed[i] = low * cos[i] - high * sin[i];
      normed[pairs + i] = high * cos[i] + low * sin[i];
    }
    for (int i = 0; i < size; i += LANES) store(out + i, load(normed + i));
  }

  void store_row(int r) const {
    const float *cos = rotations.row(positions[r]), *sin = cos + rotations.cols / 2, *key = qk.row(r) + queries.cols;
    for (int i = 0; i < queries.cols; i += size) normalize_and_rotate(qk.row(r) + i, q_norm.data, cos, sin, queries.row(r) + i);
    if (slots[r] < 0) return;
    T* row = cache.row(slots[r]);
    if (!selection.pools_keys) return normalize_and_rotate(key, k_norm.data, cos, sin, row);
    alignas(64) float entry[2 * MAX_INDEX_HEAD] = {};
    std::copy_n(sin, pairs, std::copy_n(cos, pairs, std::copy_n(key, size, entry)));
    for (int i = 0; i < cache.cols; i += LANES) store(row + i, load(entry + i));
  }

  void pool(int slot) const {
    const int count = selection.block_size, first = slot + 1 - count;
    if (slot < 0 || (slot + 1) % count) return;
    alignas(64) float mean[MAX_INDEX_HEAD], angles[MAX_INDEX_HEAD];
    for (int i = 0; i < size; i += LANES) {
      Floats sum{};
      for (int member = first; member <= slot; ++member) sum += load(cache.row(member) + i);
      store(mean + i, sum / float(count));
    }
    for (int i = size; i < cache.cols; i += LANES) store(angles + i - size, load(cache.row(first) + i));
    normalize_and_rotate(mean, k_norm.data, angles, angles + pairs, cache.row(slot));
  }
};

// A task writes one list of one token.
template <class T>
struct ChooseBlocks : Op {
  using Op::Op;
  Array<const Act<T>> queries = arg();
  Array<const int32_t> positions = arg(), query_starts = arg(), page_starts = arg(), page_ids = arg();
  BlockSelection selection{arg};
  Array<const T> cache = arg();
  Array<int32_t> chosen = arg();

  int plan(int, int) override { return queries.rows() * selection.lists(); }

  void run(int, int task) override {
    static thread_local std::vector<float> scores;
    static thread_local std::vector<int> order;
    const int r = task / selection.lists(), list = task % selection.lists(), top = selection.top_blocks;
    const int count = selection.candidates(positions[r]), kept = std::min(count, top);
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    if (kept < count) {
      const int sequence = std::upper_bound(query_starts.data, query_starts.data + query_starts.rows(), r) - query_starts.data - 1;
      scores.resize(count);
      for (int block = 0; block < count; ++block) {
        const float score = score_block(queries.row(r) + list * selection.size, &page_ids[page_starts[sequence]], block);
        scores[block] = score == score ? score : INFINITY;  // so that the order is total, and the fault shows
      }
      auto better = [own = scores.data()](int a, int b) { return own[a] != own[b] ? own[a] > own[b] : a < b; };
      std::nth_element(order.begin(), order.begin() + kept, order.end(), better);
      std::sort(order.begin(), order.begin() + kept);
    }
    int32_t* out = chosen.row(r) + list * top;
    std::fill(std::copy_n(order.begin(), kept, out), out + top, -1);
  }

  INLINE float score_block(const Act<T>* query, const int32_t* table, int block) const {
    auto product = [&](int head, int position) {
      const T* key = cache.row(int64_t(table[position / PAGE]) * PAGE + position % PAGE);
      Floats sum{};
      for (int i = 0; i < selection.size; i += LANES) sum = fma(load(query + head * selection.size + i), load(key + i), sum);
      return lane_sum(sum);
    };
    const int first = block * selection.block_size, last = first + selection.block_size - 1;
    float score = selection.pools_keys ? 0 : -INFINITY;
    if (selection.pools_keys)
      for (int head = 0; head < selection.heads; ++head) score += std::max(product(head, last), 0.f);
    else
      for (int position = first; position <= last; ++position) score = std::max(score, product(0, position));
    return score;
  }
};

// A token that skips blocks attends as if its keys were a shorter sequence, which is cut into splits as usual.
// Any other token takes the ordinary path, and so shares its reads with its neighbours.
template <class T>
struct BlockAttention : Attention<T> {
  using Base = Attention<T>;
  using Base::Base, Base::arg, Base::cache, Base::size, Base::group, Base::positions, Base::tables, Base::reach;
  BlockSelection selection{arg};
  Array<const int32_t> chosen = arg();

  // The keys that are certain to be neighbours within a page.
  const int run_length = std::gcd(selection.block_size, PAGE);

  bool claims_first() const override { return true; }

  void find_keys() override {
    Base::find_keys();
    for (int r = 0; r < int(tables.size()); ++r)
      if (const int skipped = selection.skipped_keys(positions[r])) {
        reach[r] -= skipped;
        tables[r].stride = 1;  // a row whose keys depend on the head is in a bundle by itself
      }
  }

  // Returns the slot of the n-th key that row `r` attends to.
  int64_t slot_of(int r, int head, int n) const {
    const int block_size = selection.block_size, top = selection.top_blocks;
    const int32_t* list = chosen.row(r) + (selection.pools_keys ? 0 : head * top);
    const int position = n < top * block_size ? list[n / block_size] * block_size + n % block_size : n + positions[r] - reach[r];
    return int64_t(tables[r].pages[position / PAGE]) * PAGE + position % PAGE;
  }

  void attend_split(Range rows, int split, int head, SplitPages, const Act<T>* gathered, Partial* totals) const override {
    const int r = rows.begin, first = split * SPLIT;
    // The next split may be another row's, whose pages are not known here, so nothing is prefetched.
    if (!tables[r].stride) return Base::attend_split(rows, split, head, {}, gathered, totals);
    const int count = std::min(reach[r] + 1 - first, SPLIT), pages = ceil_div(count, PAGE);
    Range ranges[Base::MAX_QUERIES];
    std::fill_n(ranges, group, Range{0, count});
    if (run_length == PAGE) {
      int32_t ids[SPLIT_PAGES];
      for (int page = 0; page < pages; ++page) ids[page] = slot_of(r, head, first + page * PAGE) / PAGE;
      return this->attend_ranges({ids, pages, head}, {}, group, ranges, gathered, totals);
    }

    const Cache<T> packed = packed_cache();
    std::fill_n(packed.pages.row(pages - 1), packed.pages.cols, T{});  // a weight of zero would not cancel an old NaN
    for (int n = 0; n < count; n += run_length) copy_run(slot_of(r, head, first + n), head, packed, n);
    const SplitPages in_turn{Base::IN_TURN, pages, 0};
    if (!cache.kind) return this->attend_pages(packed, in_turn, {}, group, ranges, gathered, totals);
    this->attend_pages(dequantized(packed, count), in_turn, {}, group, ranges, gathered, totals);
  }

  // Returns this thread's scratch cache for one KV head's split, in the format of the real cache.
  Cache<T> packed_cache() const {
    static thread_local std::vector<T> numbers;
    const int stride = cache.head_stride();
    numbers.resize(SPLIT_PAGES * stride);
    return {{numbers.data(), nullptr, SPLIT_PAGES, stride, stride}, size, cache.kind};
  }

  // Copies one head's run of keys and values from `slot` of the cache to slot `n` of `packed`.
  void copy_run(int64_t slot, int head, const Cache<T>& packed, int n) const {
    const int source = slot % PAGE, target = n % PAGE, item = cache.kind ? 1 : sizeof(T), per_word = sizeof(Word) / item;
    const Word* from = reinterpret_cast<const Word*>(cache.scales(slot / PAGE, head));
    Word* to = reinterpret_cast<Word*>(packed.scales(n / PAGE, 0));
    // The scales, if there are any, and the keys are lines with a word for each token.
    for (int line = (cache.kind ? 2 : 0) + size / per_word; line; --line, from += PAGE, to += PAGE)
      for (int token = 0; token < run_length; ++token) to[target + token] = from[source + token];
    if (run_length % per_word == 0) {
      std::copy_n(from + source / per_word * size, run_length / per_word * size, to + target / per_word * size);
      return;
    }
    auto offset = [&](int token, int i) { return (token / per_word * size + i) * sizeof(Word) + token % per_word * item; };
    for (int i = 0; i < size; ++i)
      std::memcpy(reinterpret_cast<char*>(to) + offset(target, i), reinterpret_cast<const char*>(from) + offset(source, i), run_length * item);
  }

  Cache<Act<T>> dequantized(const Cache<T>& packed, int count) const {
    const Cache<Act<T>> plain = this->room();
    const SubnormalInputs mode;
    const auto expand = cache.kind == QuantFormat::FP8 ? &Cache<T>::template expand<Act<T>, true> : &Cache<T>::template expand<Act<T>, false>;
    for (int page = 0; page * PAGE < count; ++page)
      (packed.*expand)(page, 0, std::min(PAGE, count - page * PAGE), reinterpret_cast<Word*>(plain.keys(page, 0)), packed.scales(page, 0));
    return plain;
  }
};
