// The base class of operations, and the way that their arguments arrive from Python.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>

// Mirrored by `NativeArgument` in native.py: a tensor of one or two dimensions, or a number.
struct Argument {
  void* data;           // null for an absent tensor
  const int32_t* live;  // where a replay keeps the number of rows in use; null if that is `rows`
  int64_t rows, cols, stride;
  double number;
};

template <class T>
struct Array {
  T* data;
  const int32_t* live;
  int capacity, cols;
  int64_t stride;

  int rows() const { return live ? *live : capacity; }
  T* row(int64_t r) const { return data + r * stride; }
  T& operator[](int64_t r) const { return *row(r); }
};

// Hands out a call's arguments in order, so an operation's members are its signature.
class Arguments {
 public:
  explicit Arguments(const Argument* first) : next_(first) {}

  struct Next {
    const Argument& a;
    operator int() const { return int(a.number); }
    operator float() const { return float(a.number); }
    template <class T>
    operator Array<T>() const {
      return {static_cast<T*>(a.data), a.live, int(a.rows), int(a.cols), a.stride};
    }
  };
  Next operator()() { return {*next_++}; }

 private:
  const Argument* next_;
};

// The right to write a task's results. Two threads may be running one task, and the first to ask gets it.
class Claim {
 public:
  enum State : uint8_t { OPEN, CONTESTED, WON, DONE };
  explicit Claim(std::atomic<State>& state) : state_(state) {}

  bool win() {
    for (State seen = OPEN; seen < WON && !won_;) won_ = state_.compare_exchange_strong(seen, WON);
    return won_;
  }
  bool lost() const { return !won_ && state_.load(std::memory_order_relaxed) >= WON; }
  // Returns whether this thread did the task.
  bool close() {
    if (won_) state_.store(DONE, std::memory_order_release);
    return won_;
  }

 private:
  std::atomic<State>& state_;
  bool won_ = false;
};

// An operation is one or more stages of independent tasks. How the work is cut into tasks may
// depend on the row and thread counts; the arithmetic behind any one output never does.
struct Op {
  explicit Op(Arguments arguments) : arg(arguments) {}
  virtual ~Op() = default;
  virtual int stages() const { return 1; }
  // Returns the stage's task count. It is called before any stage of the program runs.
  virtual int plan(int stage, int threads) = 0;
  // An operation overrides one of these two.
  virtual void run(int /*stage*/, int /*task*/) {}
  // An operation that claims only once it has its results lets another thread take over from one that has lost its
  // core. The loser may wake when later stages have written over its inputs, so those must decide no address.
  virtual void attempt(int stage, int task, Claim& claim) {
    if (claim.win()) run(stage, task);
  }
  // Returns whether the program's results are invalid. It is called after the program has run.
  virtual bool failed() const { return false; }

  Arguments arg;  // valid only while the members are being initialised
};

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An operation that treats each row by itself.
struct RowOp : Op {
  using Op::Op;
  virtual int rows() const = 0;
  virtual void run_row(int r) = 0;

  int plan(int, int threads) final {
    per_task_ = std::clamp(rows() / (4 * threads), 1, 16);
    return ceil_div(rows(), per_task_);
  }
  void run(int, int task) final {
    for (int r = task * per_task_, end = std::min(rows(), r + per_task_); r < end; ++r) run_row(r);
  }

 private:
  int per_task_ = 1;
};
