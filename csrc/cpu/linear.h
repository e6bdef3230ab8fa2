// Matrices of weights: packing them, multiplying by them, and reading rows back.
// References: write_rows, linear, logits and embedding in reference.py.
//
// A matrix [N, K] is stored in panels of kTileCols outputs, [N / kTileCols][K / depth][kTileCols]
// [depth], padded with zeros. A product then reads memory from start to end, once.
#pragma once

#include "thread_pool.h"
#include "tile.h"

template <class T>
struct Matrix {
  static constexpr int64_t kStep = kTileCols * kDepth<T>;  // elements per step of the inner loop
  T* data;
  int64_t N, K;

  int64_t steps() const { return ceil_div(K, kDepth<T>); }
  int64_t panels() const { return ceil_div(N, kTileCols); }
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
  // Sixteen rows by a short stretch of K at a time, so that whole cache lines are written.
  constexpr int64_t kRows = 16, kStretch = 64;
  pool.for_each(ceil_div(count, kRows), [&](int64_t task, Scratch&) {
    for (int64_t k = 0; k < w.K; k += kStretch)
      for (int64_t i = task * kRows; i < std::min(count, (task + 1) * kRows); i++)
        copy_row(w.row(first + i) + k * kTileCols, w.kStep, rows + i * w.K + k, kDepth<T>,
                 std::min(kStretch, w.K - k));
  });
}

template <class T>
void embedding(ThreadPool& pool, T* out, const int32_t* token_ids, Matrix<T> w, int64_t M) {
  pool.for_each_row(M, w.K * 8, [&](int64_t m) {
    copy_row(out + m * w.K, kDepth<T>, w.row(token_ids[m]), w.kStep, w.K);
  });
}

// One tile of rows against a stretch of one panel.
template <class T, class Out>
struct Pass {
  const Operand<T>* x;
  int64_t x_stride;
  const T* weights;
  int64_t steps;
  float* partial;  // [rows][kTileCols]: the sums between two stretches
  bool is_first, is_last;
  Out* out;
  int64_t out_stride, columns;
  const T* bias;
  uintptr_t ahead;       // where to prefetch,
  int64_t ahead_stride;  // and how many bytes further each time

  template <int Rows, int Prefetches>
  __attribute__((noinline)) void run() const {
    Tile<Rows, kTileVecs> tile;
    tile.for_each([&](Vec& sum, int r, int c) {
      sum = is_first ? Vec{} : load(partial + r * kTileCols + c);
    });
    const Operand<T>* a = x;
    const T* b = weights;
    const int64_t row_stride = x_stride, stride = ahead_stride;
    uintptr_t next = ahead;
    for (const T* end = b + steps * Matrix<T>::kStep; b < end; b += Matrix<T>::kStep) {
      UNROLL for (int i = 0; i < Prefetches; i++) prefetch(next), next += stride;
      tile.multiply(a, row_stride, [b](int v) { return b + v * kLanes * kDepth<T>; });
      a += kDepth<T>;
    }
    if (is_last && columns >= kTileCols && !bias) {
      tile.for_each([&](Vec& sum, int r, int c) { store(out + r * out_stride + c, sum); });
      return;
    }
    tile.for_each([&](Vec& sum, int r, int c) { store(partial + r * kTileCols + c, sum); });
    if (is_last) finish(Rows);
  }

  __attribute__((noinline)) void finish(int rows) const {
    for (int r = 0; r < rows; r++)
      for (int64_t c = 0; c < std::min<int64_t>(columns, kTileCols); c += kLanes) {
        Vec sum = load(partial + r * kTileCols + c);
        store(out + r * out_stride + c, bias ? sum + load(bias + c, columns - c) : sum,
              columns - c);
      }
  }
};

// out [M, N] = x [M, K] * w^T + bias. Bound by memory for a few rows, by arithmetic for many.
template <class T, class Out>
void linear(ThreadPool& pool, Out* out, const T* input, int64_t input_stride, Matrix<T> w,
            const T* bias, int64_t M) {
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

  // A task is a block of rows against one panel, taken in stretches that stay in the L2 cache.
  constexpr int64_t kBlockRows = 192, kStepBytes = Matrix<T>::kStep * sizeof(T);
  constexpr int kLinesPerStep = ceil_div(kStepBytes, 64);
  const int64_t block_rows = round_up(ceil_div(M, ceil_div(M, kBlockRows)), kTileRows);
  const int64_t stretch = ceil_div(w.steps(), ceil_div(w.steps() * kStepBytes, 192 << 10));

  pool.for_each(ceil_div(M, block_rows) * w.panels(), [&](int64_t task, Scratch& scratch) {
    const int64_t panel = task % w.panels(), n = panel * kTileCols;
    const int64_t first_row = task / w.panels() * block_rows;
    const int64_t rows = std::min(block_rows, M - first_row), passes = ceil_div(rows, kTileRows);
    float* partial = scratch.get<float>(rows * kTileCols);
    for (int64_t step = 0; step < w.steps(); step += stretch) {
      const int64_t steps = std::min(stretch, w.steps() - step), bytes = steps * kStepBytes;
      const T* weights = w.panel(panel) + step * w.kStep;
      // The passes over this stretch fetch the next one between them. A lone pass has nothing to
      // hide the wait behind, and only needs to run a little ahead of itself.
      const uintptr_t ahead = uintptr_t(weights) + (passes == 1 ? 4096 : bytes);
      const bool few = passes < kLinesPerStep;
      for (int64_t p = 0; p < passes; p++) {
        const int64_t r = rows * p / passes, m = first_row + r;
        Pass<T, Out> pass{.x = x + m * x_stride + step * kDepth<T>,
                          .x_stride = x_stride,
                          .weights = weights,
                          .steps = steps,
                          .partial = partial + r * kTileCols,
                          .is_first = step == 0,
                          .is_last = step + steps == w.steps(),
                          .out = out + m * w.N + n,
                          .out_stride = w.N,
                          .columns = w.N - n,
                          .bias = bias ? bias + n : nullptr,
                          .ahead = ahead + bytes * p / passes,
                          .ahead_stride = ceil_div(kStepBytes, passes * (few ? kLinesPerStep : 1))};
        with_constant<kTileRows>(rows * (p + 1) / passes - r, [&]<int Rows>() {
          few ? pass.template run<Rows, kLinesPerStep>() : pass.template run<Rows, 1>();
        });
      }
    }
  });
}
