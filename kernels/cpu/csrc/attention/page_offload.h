// Copies selected pages from a cache in host memory. See `DevicePageCache` in kernels/interface/long_context.py.
#pragma once
#include "attention/page_selection.h"

struct BringPages : Op {
  using Op::Op;
  Array<const uint8_t> far = arg();
  Array<uint8_t> near = arg();
  int first = arg();
  Array<int32_t> homes = arg(), tenants = arg(), marks = arg();
  Array<int64_t> counts = arg();
  Lists lists{arg};
  Array<const int32_t> roll = arg(), positions = arg(), places = arg(), slots = arg();

  enum Count { CALLS, HAND, LISTED, COPIED };
  static constexpr int PARTS = 8;  // tasks into which one head's copies are divided
  const int kv = homes.capacity, bytes = far.cols / kv;

  struct Copy {
    int from, to;
  };
  std::vector<std::vector<Copy>> copies{size_t(kv)};

  int stages() const override { return 2; }
  int plan(int stage, int) override { return stage ? kv * PARTS : kv; }

  void run(int stage, int task) override {
    if (!stage) return assign(task);
    const int head = task / PARTS, count = copies[head].size();
    for (int i = part_start(count, PARTS, task % PARTS); i < part_start(count, PARTS, task % PARTS + 1); ++i)
      std::memcpy(near.row(copies[head][i].to) + head * bytes, far.row(copies[head][i].from) + head * bytes, bytes);
  }

  void each_entry(int head, auto visit) const {
    for (int r = 0, line = 0; r < positions.rows(); ++r)
      if (places[r] >= 0) std::for_each_n(lists.pages.row(line++ * kv + head), lists.length(positions[r]), visit);
  }

  void assign(int head) {
    constexpr int STAGED = -1;  // stands for a page's slot during this call, if the page is staged
    int32_t *home = homes.row(head), *tenant = tenants.row(head), *mark = marks.row(head);
    int64_t* count = counts.row(head);
    const int32_t call = int32_t(++count[CALLS]);
    std::vector<Copy>& own = copies[head];
    own.clear();
    for (int r = 0; roll.data && r < slots.rows(); ++r)
      if (slots[r] >= 0) home[slots[r] / PAGE] = 0;
    each_entry(head, [&](int32_t page) {
      count[LISTED] += bool(roll.data);
      if (home[page]) mark[home[page] - 1] = call;
    });

    int untried = tenants.cols, slot = count[HAND];
    each_entry(head, [&](int32_t& entry) {
      const int page = entry;
      for (; !home[page] && untried; --untried, slot = (slot + 1) % tenants.cols)
        if (mark[slot] != call) {
          if (tenant[slot] && home[tenant[slot] - 1] == slot + 1) home[tenant[slot] - 1] = 0;
          home[page] = slot + 1, tenant[slot] = page + 1, count[HAND] = (slot + 1) % tenants.cols;
          own.push_back({page, first + slot});
        }
      if (!home[page] && roll.data) home[page] = STAGED, own.push_back({page, page});
      if (home[page] > 0) entry = first + home[page] - 1;
    });
    count[COPIED] += own.size();
    for (int i = 1; roll.data && i <= roll[0]; ++i)
      if (home[roll[i]] != STAGED) own.push_back({roll[i], roll[i]});
    for (const Copy& copy : own) home[copy.from] = std::max(home[copy.from], 0);
  }
};
