// Unquantized (float32, bf16 or fp16) weights: packing, matmul and embedding lookup.
// References: write_rows, linear, logits and embedding in reference.py.
//
// A step of a panel (see matmul.h) is [kTileCols][depth], padded with zeros.
#pragma once

#include "matmul.h"

template <class T>
struct Matrix {
  static constexpr int64_t kStep = kTileCols * kDepth<T>;  // elements per step of the inner loop
  T* data;
  int64_t N, K;

  int64_t steps() const { return ceil_div(K, kDepth<T>); }
  int64_t panels() const { return ceil_div(N, kTileCols); }
  int64_t bytes() const { return panels() * steps() * kStep * sizeof(T); }
  T* panel(int64_t index) const { return data + index * steps() * kStep; }
  T* row(int64_t n) const { return panel(n / kTileCols) + n % kTileCols * kDepth<T>; }
};

// Copies a row of length K between two layouts; a stride is the distance between steps.
template <class T>
void copy_row(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t K) {
  for (int64_t step = 0; step < K / kDepth<T>; step++, to += to_stride, from += from_stride)
    std::memcpy(to, from, sizeof(T) * kDepth<T>);
  if (K % kDepth<T>) *to = *from;
}

template <class T>
void write_rows(ThreadPool& pool, Matrix<T> w, int64_t first, const T* rows, int64_t count) {
  // Copy sixteen rows by a short slice of K at a time, so that whole cache lines are written.
  constexpr int64_t kRows = 16, kSliceLength = 64;
  pool.for_each(ceil_div(count, kRows), [&](int64_t task, Scratch&) {
    for (int64_t k = 0; k < w.K; k += kSliceLength)
      for (int64_t i = task * kRows; i < std::min(count, (task + 1) * kRows); i++)
        copy_row(w.row(first + i) + k * kTileCols, w.kStep, rows + i * w.K + k, kDepth<T>,
                 std::min(kSliceLength, w.K - k));
  });
}

template <class T>
void embedding(ThreadPool& pool, T* out, const int32_t* token_ids, Matrix<T> w, int64_t M) {
  pool.for_each_row(M, w.K * 8, [&](int64_t m) {
    copy_row(out + m * w.K, kDepth<T>, w.row(token_ids[m]), w.kStep, w.K);
  });
}

// Prefetches a memory range incrementally, interleaved with the arithmetic.
struct Prefetcher {
  uintptr_t next;
  int64_t stride;

  template <int Count>
  ALWAYS_INLINE void advance() {
    UNROLL for (int i = 0; i < Count; i++) prefetch(next), next += stride;
  }
};

// One cache block of a task: a slice of its panel along K. The sums carry over to the next slice.
struct KSlice : Task {
  int64_t first_step, steps;
  const char* weights;
  int64_t bytes;
  bool is_first, is_last;

  // Calls pass<Rows, Prefetches>(the first row in the block, a Prefetcher) for each tile of rows.
  // Each pass advances its Prefetcher by Prefetches, `advances` times.
  template <int MaxRows, class Pass>
  ALWAYS_INLINE void for_each_pass(int64_t advances, Pass pass) const {
    // Together the passes prefetch the next K slice. A single pass has no arithmetic to hide that
    // latency behind, so it prefetches only kLead bytes ahead of its own reads.
    const int64_t passes = ceil_div(rows, MaxRows);
    constexpr int64_t kLead = kLanes == 8 ? 2048 : 6144;  // tuned on Zen 3 (AVX2) and on Zen 5
    const uintptr_t ahead = uintptr_t(weights) + (passes == 1 ? kLead : bytes);
    const bool few = passes < kLinesPerStep;
    const int64_t stride = ceil_div(bytes, passes * advances * (few ? kLinesPerStep : 1));
    for (int64_t p = 0; p < passes; p++) {
      const int64_t r = rows * p / passes;
      const Prefetcher prefetcher{ahead + bytes * p / passes, stride};
      with_constant<MaxRows>(rows * (p + 1) / passes - r, [&]<int Rows>() {
        few ? pass.template operator()<Rows, kLinesPerStep>(r, prefetcher)
            : pass.template operator()<Rows, 1>(r, prefetcher);
      });
    }
  }
};

// The microkernel: multiplies Rows input rows x, from `row` of the block, by one K slice.
template <int Rows, int Prefetches, class T, class Out>
__attribute__((noinline)) void multiply_floats(const Result<T, Out>& result, const KSlice& s,
                                               int64_t row, const Operand<T>* x, int64_t x_stride,
                                               Prefetcher prefetcher) {
  float* sums = s.sums + row * kTileCols;
  Tile<Rows, kTileVecs> tile{};
  if (!s.is_first)
    tile.for_each([&](Vec& sum, int r, int c) { sum = load(sums + r * kTileCols + c); });
  const T* b = (const T*)s.weights;
  for (const T* end = b + s.steps * Matrix<T>::kStep; b < end; b += Matrix<T>::kStep) {
    prefetcher.advance<Prefetches>();
    tile.multiply(x, x_stride, [b](int v) { return b + v * kLanes * kDepth<T>; });
    x += kDepth<T>;
  }
  if (const int64_t N = result.N; s.is_last && s.column + kTileCols <= N) {
    if (const T* bias = result.bias)
      tile.for_each([&](Vec& sum, int, int c) { sum += load(bias + s.column + c); });
    Out* out = result.data + (s.first_row + row) * N + s.column;
    tile.for_each([&](Vec& sum, int r, int c) { store(out + r * N + c, sum); });
    return;
  }
  tile.for_each([&](Vec& sum, int r, int c) { store(sums + r * kTileCols + c, sum); });
  if (s.is_last) result.write(s, row, Rows);
}

// GEMV path, for one input row per matrix. With AVX2, one panel gives a row only two accumulators,
// too few to hide latency, and one memory stream. So each task takes a panel from each third of the
// matrix, and a thread reads three long streams.
template <class T, class Out>
void gemv(ThreadPool& pool, const Result<T, Out>& result, const Operand<T>* input,
          int64_t input_stride, Matrix<T> w, InputRows M) {
  constexpr int64_t kPanels = 3, kStep = Matrix<T>::kStep, kLead = 768;
  const int64_t panels = w.panels(), tasks = ceil_div(panels, kPanels), length = w.steps() * kStep;
  pool.for_each(M * tasks, [&](int64_t task, Scratch&) {
    const int64_t row = task / tasks, first = task % tasks;
    const int64_t window = M.blocks.empty() ? 0 : M.blocks[row].first_panel;
    const T* b[kPanels];
    UNROLL for (int p = 0; p < kPanels; p++) b[p] =
        w.panel(window + std::min(first + p * tasks, panels - 1));
    Tile<1, kPanels * kTileVecs> tile{};
    const Operand<T>* x = input + row * input_stride;
    for (int64_t i = 0; i < length; i += kStep, x += kDepth<T>) {
      UNROLL for (int p = 0; p < kPanels; p++) prefetch(uintptr_t(b[p] + i) + kLead);
      tile.multiply(
          x, 0, [&](int v) { return b[v / kTileVecs] + i + v % kTileVecs * kLanes * kDepth<T>; });
    }
    const int64_t N = result.N;
    tile.for_each([&](Vec& sum, int, int c) {
      if (const int64_t n = (first + c / kTileCols * tasks) * kTileCols + c % kTileCols; n < N)
        store(result.data + row * N + n, result.bias ? sum + load(result.bias + n, N - n) : sum,
              N - n);
    });
  });
}

// result [M, N] = input [M, K] * w^T + bias
template <class T, class Out>
void linear(ThreadPool& pool, Result<T, Out> result, const T* input, int64_t input_stride,
            Matrix<T> w, InputRows M) {
  using A = Operand<T>;
  const A* x = reinterpret_cast<const A*>(input);
  int64_t x_stride = input_stride;
  if (!std::is_same_v<A, T> || w.K % kDepth<T>) {
    x_stride = round_up(w.K + 1, 16);
    A* copy = pool.shared.get<A>(M * x_stride);
    pool.for_each_row(M, w.K, [&](int64_t m) {
      convert(copy + m * x_stride, input + m * input_stride, w.K);
      copy[m * x_stride + w.K] = A{};
    });
    x = copy;
  }

  if constexpr (kLanes == 8)
    if (M.most == 1) return gemv(pool, result, x, x_stride, w, M);

  auto multiply = [&](const KSlice& s) {
    s.for_each_pass<kTileRows>(s.steps, [&]<int Rows, int Prefetches>(int64_t r, Prefetcher next) {
      const A* rows = x + (s.first_row + r) * x_stride + s.first_step * kDepth<T>;
      multiply_floats<Rows, Prefetches>(result, s, r, rows, x_stride, next);
    });
  };
  const int64_t steps = w.steps(), step_bytes = w.kStep * sizeof(T);
  auto length_for = [&](int64_t bytes) {
    return ceil_div(steps, ceil_div(steps * step_bytes, bytes));
  };
  const int64_t short_length = length_for(20 << 10), long_length = length_for(192 << 10);
  for_each_task(pool, M, w.panels(), [&](const Task& task) {
    // With only a few passes, a K slice that fits the L1 cache is fastest.
    const bool is_short = task.rows > kTileRows && task.rows <= 4 * kTileRows;
    for (int64_t first = 0, count; first < steps; first += count) {
      count = std::min(is_short ? short_length : long_length, steps - first);
      const char* weights = (const char*)w.panel(task.panel) + first * step_bytes;
      multiply({task, first, count, weights, count * step_bytes, !first, first + count == steps});
    }
  });
}
