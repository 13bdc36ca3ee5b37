// Attention over the paged KV cache: groups a step's queries, and divides them among the threads.
//
// A bundle is neighbouring rows that read the same pages: a chunk of one prompt, or sequences with a
// common prefix. Its rows and all the query heads of a KV head read each shared split once. A split is
// a fixed range of key positions; see split.h.
#pragma once
#include <memory>
#include <vector>

#include "attention/split.h"

template <class T>
struct Attention : Op {
  using Op::Op;
  Array<const Act<T>> queries = arg();
  Array<const int32_t> positions = arg(), query_starts = arg(), page_starts = arg(), page_ids = arg();
  Cache<T> cache{arg(), arg(), arg()};
  float scale = arg(), soft_cap = arg();  // 0 for no cap
  int window = arg();  // 0 for none
  int chunked = arg();  // whether the window starts at a multiple of its size
  int causal = arg();
  Array<const float> sinks = arg();  // for each query head, if any
  Array<const int32_t> lookahead = arg();  // if any: how many later tokens of its sequence each row sees
  Array<Act<T>> out = arg();

  static constexpr int MAX_QUERIES = 96;  // per bundle and KV head
  static constexpr int32_t IN_TURN[SPLIT_PAGES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int size = cache.head_size, group = queries.cols / size / cache.heads();

  struct Task {
    Range rows, splits;
    int head;
    int partials;  // where its results go in `partials`; -1 if it has all the splits and finishes the rows
  };
  struct Table {
    const int32_t* pages;
    int64_t stride = 0;  // from one KV head's page table to the next; 0 if they share one
  };
  std::vector<Table> tables;  // each row's page table
  std::vector<int> reach;     // the last position that each row sees
  std::vector<Task> tasks, folds;
  std::vector<Partial> partials;

  int stages() const override { return 2; }

  virtual void find_keys() {
    for (int s = 0; s + 1 < query_starts.rows(); ++s)
      for (int r = query_starts[s], end = query_starts[s + 1]; r < end; ++r) {
        tables.push_back({&page_ids[page_starts[s]]});
        reach.push_back(positions[causal ? r : end - 1] + keys_ahead(r));
      }
  }

  int plan(int stage, int threads) override {
    if (stage == 1) return folds.size();
    tables.clear(), reach.clear(), tasks.clear(), folds.clear();
    find_keys();

    std::vector<Task> bundles;
    for (int r = 0; r < int(tables.size()); ++r) {
      const Range splits{visible(r).begin / SPLIT, reach[r] / SPLIT + 1};
      Task* last = r ? &bundles.back() : nullptr;
      if (last && (r + 1 - last->rows.begin) * group <= MAX_QUERIES && share(r - 1, r, splits.begin)) {
        last->rows.end = r + 1;
        last->splits = {std::min(last->splits.begin, splits.begin), std::max(last->splits.end, splits.end)};
      } else {
        bundles.push_back({{r, r + 1}, splits, 0, -1});
      }
    }

    // If there are too few bundles for the threads, each split is a task and a second stage merges the results.
    const bool spread = threads > 1 && int(bundles.size()) * cache.heads() < 4 * threads;
    size_t used = 0;
    for (int head = 0; head < cache.heads(); ++head)
      for (const Task& bundle : bundles) {
        const size_t each = count(bundle), splits = bundle.splits.end - bundle.splits.begin;
        if (!spread || splits == 1 || (used + each * splits) * sizeof(Partial) > (8u << 20)) {
          tasks.push_back({bundle.rows, bundle.splits, head, -1});
          continue;
        }
        folds.push_back({bundle.rows, bundle.splits, head, int(used)});
        for (int s = bundle.splits.begin; s < bundle.splits.end; ++s, used += each)
          tasks.push_back({bundle.rows, {s, s + 1}, head, int(used)});
      }
    if (partials.size() < used) partials.resize(used);
    return tasks.size();
  }

  void attempt(int stage, int index, Claim& claim) override {
    if (stage == 1) {
      if (!claim.win()) return;
      const Task& task = folds[index];
      Partial* totals = &partials[task.partials];
      for (int s = 1; s < task.splits.end - task.splits.begin; ++s)
        for (int q = 0; q < count(task); ++q) totals[q].fold(totals[s * count(task) + q], size);
      return finish(task, totals);
    }
    const Task& task = tasks[index];
    const bool early = claims_first();
    if (early && !claim.win()) return;
    Partial totals[MAX_QUERIES];
    attend(task, index + 1 < int(tasks.size()) ? &tasks[index + 1] : nullptr, claim, totals);
    if (!early && !claim.win()) return;
    if (task.partials < 0) return finish(task, totals);
    for (int q = 0; q < count(task); ++q) {
      partials[task.partials + q].sum = 0;
      partials[task.partials + q].fold(totals[q], size);
    }
  }

  // Keeps the contract of `Op::attempt` for a task whose addresses depend on what the step computes.
  virtual bool claims_first() const { return false; }

  int count(const Task& task) const { return (task.rows.end - task.rows.begin) * group; }

  int keys_ahead(int r) const { return lookahead.data ? lookahead[r] : 0; }

  // A window counts back from the row's own position, however far ahead the row sees.
  Range visible(int r) const {
    if (!window) return {0, reach[r] + 1};
    const int position = reach[r] - keys_ahead(r);
    return {chunked ? position - position % window : std::max(0, position + 1 - window), reach[r] + 1};
  }

  bool share(int a, int b, int split) const {
    if (tables[a].stride || tables[b].stride) return false;  // not known until the step runs
    if (tables[a].pages == tables[b].pages) return true;
    const int first = split * SPLIT_PAGES;
    return std::min(reach[a], reach[b]) + 1 >= (split + 1) * SPLIT &&
           std::equal(tables[a].pages + first, tables[a].pages + first + SPLIT_PAGES, tables[b].pages + first);
  }

  SplitPages pages_of(int r, int split, int head) const {
    const int count = std::clamp(reach[r] / PAGE + 1 - split * SPLIT_PAGES, 0, SPLIT_PAGES);
    return {tables[r].pages + head * tables[r].stride + split * SPLIT_PAGES, count, head};
  }

  void attend(const Task& task, const Task* following, const Claim& claim, Partial* totals) const {
    alignas(64) Act<T> gathered[MAX_QUERIES * MAX_HEAD];
    const Range rows = task.rows;
    for (int r = rows.begin; r < rows.end; ++r)
      std::copy_n(queries.row(r) + task.head * group * size, group * size, gathered + (r - rows.begin) * group * size);
    for (int q = 0; q < count(task); ++q) totals[q].sum = 0;

    for (int split = task.splits.begin; split < task.splits.end && !claim.lost(); ++split)
      for (int first = rows.begin, end; first < rows.end; first = end) {
        for (end = first + 1; end < rows.end && share(end - 1, end, split);) ++end;
        const SplitPages next = end < rows.end               ? pages_of(end, split, task.head)
                                : split + 1 < task.splits.end ? pages_of(rows.begin, split + 1, task.head)
                                : following ? pages_of(following->rows.begin, following->splits.begin, following->head)
                                            : SplitPages{};
        const int skipped = (first - rows.begin) * group;
        attend_split({first, end}, split, task.head, next, gathered + skipped * size, totals + skipped);
      }
  }

  // `rows` all have the same pages in this split.
  virtual void attend_split(Range rows, int split, int head, SplitPages next, const Act<T>* gathered, Partial* totals) const {
    Range ranges[MAX_QUERIES];
    int total = 0;
    for (int r = rows.begin; r < rows.end; ++r, total += group)
      std::fill_n(ranges + total, group,
                  Range{std::max(visible(r).begin - split * SPLIT, 0), std::min(visible(r).end - split * SPLIT, SPLIT)});
    attend_ranges(pages_of(rows.end - 1, split, head), next, total, ranges, gathered, totals);
  }

  void attend_ranges(SplitPages pages, SplitPages next, int total, const Range* ranges, const Act<T>* gathered,
                     Partial* totals) const {
    if (!cache.kind) return attend_pages(cache, pages, next, total, ranges, gathered, totals);
    Range keys{SPLIT, 0};
    for (int q = 0; q < total; q += group)
      if (!ranges[q].empty()) keys = {std::min(keys.begin, ranges[q].begin), std::max(keys.end, ranges[q].end)};
    attend_pages(expanded(pages, keys, next), {IN_TURN, pages.count, 0}, {}, total, ranges, gathered, totals);
  }

  // Returns this thread's unquantized scratch cache for one KV head's split.
  Cache<Act<T>> room() const {
    struct alignas(64) Room {
      Act<T> numbers[2 * SPLIT * MAX_HEAD];
    };
    thread_local const auto own = std::make_unique<Room>();
    return {{own->numbers, nullptr, SPLIT_PAGES, 2 * PAGE * size, 2 * PAGE * size}, size};
  }

  // Dequantizes the given keys of a quantized split, with their values, into that scratch cache.
  Cache<Act<T>> expanded(SplitPages pages, Range keys, SplitPages next) const {
    const Cache<Act<T>> plain = room();
    const SubnormalInputs mode;
    for (int page = keys.begin / PAGE; page * PAGE < keys.end; ++page) {
      const bool last = page + 1 >= pages.count;
      const float* ahead = last && next.count ? cache.scales(next.ids[0], next.head) : cache.scales(pages.ids[page + !last], pages.head);
      const auto expand = cache.kind == QuantFormat::FP8 ? &Cache<T>::template expand<Act<T>, true> : &Cache<T>::template expand<Act<T>, false>;
      (cache.*expand)(pages.ids[page], pages.head, std::min(PAGE, keys.end - page * PAGE), reinterpret_cast<Word*>(plain.keys(page, 0)), ahead);
    }
    return plain;
  }

  template <class Stored>
  void attend_pages(const Cache<Stored>& from, SplitPages pages, SplitPages next, int total, const Range* ranges,
                    const Act<T>* gathered, Partial* totals) const {
    for (int t = 0, tiles = ceil_div(total, TILE_ROWS); t < tiles; ++t) {
      const int first = part_start(total, tiles, t);
      with_constant<TILE_ROWS>(part_start(total, tiles, t + 1) - first, [&](auto height) {
        Partial results[height];
        SplitAttention<Stored, height>(from, pages, t + 1 == tiles ? next : SplitPages{})
            .run(gathered + first * size, ranges + first, scale, soft_cap, results);
        for (int q = 0; q < height; ++q) totals[first + q].fold(results[q], size);
      });
    }
  }

  void finish(const Task& task, const Partial* totals) const {
    for (int r = task.rows.begin; r < task.rows.end; ++r)
      for (int g = 0; g < group; ++g, ++totals) {
        const int head = task.head * group + g;
        Act<T>* to = out.row(r) + head * size;
        const float sunk = sinks.data ? exp2(splat(std::min(sinks[head] * LOG2E - totals->max, 120.f)))[0] : 0.f;
        const float inverse = 1.f / (totals->sum + sunk);
        for (int i = 0; i < size; i += LANES) store(to + i, load(totals->out + i) * inverse);
      }
  }
};
