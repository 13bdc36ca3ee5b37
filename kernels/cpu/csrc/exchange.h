// The building blocks of collectives between ranks on one host: copies, ordered sums and a barrier in two halves.
#pragma once
#include <atomic>
#include <chrono>
#include <thread>

#include "op.h"
#include "simd.h"

// Copies as many rows as `like` has, treating them as bytes.
struct Copy : RowOp {
  using RowOp::RowOp;
  Array<const char> like = arg(), from = arg();
  Array<char> to = arg();

  int rows() const override { return like.rows(); }
  void run_row(int r) override { std::memcpy(to.row(r), from.row(r), from.cols); }
};

struct Clear : RowOp {
  using RowOp::RowOp;
  Array<float> x = arg();

  int rows() const override { return x.rows(); }
  void run_row(int r) override { std::fill_n(x.row(r), x.cols, 0.f); }
};

// Copies the slots, and marks the rest of `to`, which is contiguous, as wanting no expert.
struct PostSlots : Op {
  using Op::Op;
  Array<const int32_t> from = arg();
  Array<int32_t> to = arg();

  int plan(int, int) override { return 1; }

  void run(int, int) override {
    for (int r = 0; r < from.rows(); ++r) std::copy_n(from.row(r), from.cols, to.row(r));
    std::fill(to.row(from.rows()), to.row(to.capacity), -1);
  }
};

struct AddParts : RowOp {
  using RowOp::RowOp;
  Array<float> hidden = arg();
  Array<const float> parts = arg();
  int count = arg();

  int rows() const override { return hidden.rows(); }

  void run_row(int r) override {
    const int64_t apart = parts.capacity / count * parts.stride;
    for (int i = 0; i < hidden.cols; i += LANES) {
      Floats sum = load(parts.row(r) + i);
      for (int part = 1; part < count; ++part) sum += load(parts.row(r) + part * apart + i);
      store(hidden.row(r) + i, load(hidden.row(r) + i) + sum);
    }
  }
};

// `marks` has a cache line for each rank, with the count of its arrivals, and a last one that is set permanently
// once any rank has timed out.
struct Arrive : Op {
  using Op::Op;
  Array<std::atomic<int64_t>> marks = arg();
  int rank = arg();

  int plan(int, int) override { return 1; }
  void run(int, int) override { ++marks[rank]; }
};

// Waits until every rank has arrived as often as this one.
struct Await : Arrive {
  using Arrive::Arrive;
  float seconds = arg();

  std::atomic<int64_t>& broken() const { return marks[marks.capacity - 1]; }
  bool failed() const override { return broken(); }

  void run(int, int) override {
    using namespace std::chrono;
    const auto start = steady_clock::now();
    for (int other = 0; other + 1 < marks.capacity; ++other)
      while (marks[other] < marks[rank] && !broken()) {
        const auto waited = steady_clock::now() - start;
        if (waited > duration<float>(seconds)) broken() = 1;
        else if (waited > 2ms) std::this_thread::sleep_for(50us);  // the awaited rank may need this core
        else if (waited > 20us) std::this_thread::yield();
        else relax();
      }
  }
};
