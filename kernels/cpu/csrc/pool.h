// The threads that run a program: one parallel region, with no barrier that needs every thread.
//
// The cores are shared with other processes, so any thread may be descheduled at any time. Each thread
// starts on its own contiguous share of a stage's tasks, which keeps its reads sequential, and then
// takes from the others' shares. A stage ends when its tasks are done, whoever did them. A thread that
// has waited too long for a task does that one itself, if it can: see `Op::attempt`.
#pragma once
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "op.h"
#include "simd.h"

using Program = std::vector<std::unique_ptr<Op>>;

class Pool {
 public:
  // The caller of `run` is the first thread.
  Pool() = default;
  ~Pool() {
    stopping_ = true;
    announce();
    for (auto& worker : workers_) worker.join();
  }

  // The new thread inherits the caller's affinity.
  void add_thread() {
    workers_.emplace_back([this, id = threads()] { serve(id); });
  }

  // Returns a count that grows while a program advances. Any thread may call it.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  void run(const Program& program) {
    const int count = threads();
    bool parallel = false;
    size_t total = 0;
    stages_.clear();
    for (auto& op : program)
      for (int stage = 0; stage < op->stages(); ++stage)
        if (int tasks = op->plan(stage, count)) {
          stages_.push_back({op.get(), stage, tasks, total});
          parallel |= tasks > 1, total += tasks;
        }
    const size_t needed = stages_.size() * (count + 1);
    if (counters_.size() < needed) counters_ = std::vector<Counter>(needed);
    for (size_t i = 0; i < needed; ++i) counters_[i].value.store(0, std::memory_order_relaxed);
    if (states_.size() < total) states_ = std::vector<std::atomic<Claim::State>>(total);
    for (size_t i = 0; i < total; ++i) states_[i].store(Claim::OPEN, std::memory_order_relaxed);

    if (!parallel) return work(0);
    announce();
    work(0);
    ++epoch_;
    wait_until([&] { return inside_ == 0; });
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto SPIN = std::chrono::microseconds(20);  // then let other threads run
  // Then leave the core idle. It outlasts the Python between two steps, since waking a core is slow.
  static constexpr auto LINGER = std::chrono::milliseconds(2);

  struct Stage {
    Op* op;
    int index, tasks;
    size_t first_state;
  };
  struct alignas(64) Counter {
    std::atomic<int> value;
  };

  int threads() const { return int(workers_.size()) + 1; }

  void announce() {
    {
      std::lock_guard lock(mutex_);
      ++epoch_;
    }
    wake_.notify_all();
  }

  // Returns whether `ready` became true before the time to linger ran out.
  static bool linger(auto ready, Clock::duration longest = LINGER) {
    if (ready()) return true;
    for (const auto start = Clock::now();;) {
      for (int i = 0; i < 16; ++i) {
        if (ready()) return true;
        relax();
      }
      const auto waited = Clock::now() - start;
      if (waited > longest) return false;
      if (waited > SPIN) std::this_thread::yield();
    }
  }

  // A long wait means that the awaited thread lost its core. Sleeping offers it this one.
  static void wait_until(auto ready) {
    if (linger(ready)) return;
    while (!ready()) std::this_thread::sleep_for(SPIN);
  }

  void serve(int id) {
    for (uint64_t seen = 0;;) {
      auto changed = [&] { return epoch_ != seen; };
      if (!linger(changed)) {
        std::unique_lock lock(mutex_);
        wake_.wait(lock, changed);
      }
      seen = epoch_;
      if (stopping_) return;
      ++inside_;
      if (seen % 2 == 1 && epoch_ == seen) work(id);
      --inside_;
    }
  }

  void work(int id) {
    const FixedFloatMode mode;
    const int count = threads();
    Counter* counters = counters_.data();
    for (const Stage& stage : stages_) {
      std::atomic<int>& done = counters[count].value;
      auto finished = [&] { return done.load(std::memory_order_acquire) >= stage.tasks; };
      const auto began = Clock::now();
      int tried = 0;
      for (int i = 0; i < count && !finished(); ++i) {
        const int owner = (id + i) % count;
        const int first = ceil_div(stage.tasks * owner, count);
        const int size = ceil_div(stage.tasks * (owner + 1), count) - first;
        std::atomic<int>& taken = counters[owner].value;
        int ran = 0;
        for (int next; taken.load(std::memory_order_relaxed) < size && (next = taken++) < size; ++tried) {
          ran += attempt(stage, first + next);
          if (id == 0) progress_.store(progress() + 1, std::memory_order_relaxed);
        }
        if (ran) done += ran;
      }
      if (!finished() && !linger(finished, SPIN + 2 * (Clock::now() - began) / std::max(tried, 1))) {
        int seen = 0;  // leading tasks that are done. A descheduled thread has not counted its own
        wait_until([&] {
          while (seen < stage.tasks && take_over(stage, seen)) ++seen;
          return seen == stage.tasks;
        });
        done += stage.tasks;
      }
      counters += count + 1;
    }
  }

  bool attempt(const Stage& stage, int task) {
    Claim claim(states_[stage.first_state + task]);
    stage.op->attempt(stage.index, task, claim);
    return claim.close();
  }

  // Returns whether the task is done. Only one thread tries, so that the others are free for the next stage.
  bool take_over(const Stage& stage, int task) {
    std::atomic<Claim::State>& state = states_[stage.first_state + task];
    Claim::State seen = state.load(std::memory_order_acquire);
    if (seen == Claim::OPEN && state.compare_exchange_strong(seen, Claim::CONTESTED)) return attempt(stage, task);
    return seen == Claim::DONE;
  }

  std::vector<std::thread> workers_;
  std::vector<Stage> stages_;
  std::vector<std::atomic<Claim::State>> states_;  // of every stage's tasks
  std::vector<Counter> counters_;   // per stage: tasks taken from each thread's share, then tasks done
  std::atomic<uint64_t> epoch_{0};  // odd while a run is open
  std::atomic<int> inside_{0};      // workers that may be reading `stages_`
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  alignas(64) std::atomic<uint64_t> progress_{0};  // tasks that the first thread has run
};
