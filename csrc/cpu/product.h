// How a product with a matrix of weights is cut into pieces, whatever the weights' format.
//
// A matrix [N, K] is stored in panels of kTileCols outputs, and a panel is a run of equal steps
// along K. A product then reads memory from start to end, once. It is bound by memory for a few
// rows, and by arithmetic for many.
#pragma once

#include "thread_pool.h"
#include "tile.h"

// The cache lines in one step of a register tile.
constexpr int kLinesPerStep = ceil_div(kTileCols * 4, 64);

// Fetches a range of memory bit by bit, in between the arithmetic.
struct Prefetcher {
  uintptr_t next;
  int64_t stride;

  template <int Count>
  ALWAYS_INLINE void advance() {
    UNROLL for (int i = 0; i < Count; i++) prefetch(next), next += stride;
  }
};

// A block of rows against a part of one panel that stays in the cache.
struct Stretch {
  int64_t first_row, rows, column, first_step, steps;
  const char* weights;
  int64_t bytes;
  float* sums;  // [rows][kTileCols], kept from one stretch of a panel to the next
  bool is_first, is_last;

  // Calls pass<Rows, Prefetches>(the first row in the block, a Prefetcher) for each tile of rows.
  // Each pass advances its Prefetcher by Prefetches, `advances` times.
  template <int MaxRows, class Pass>
  ALWAYS_INLINE void for_each_pass(int64_t advances, Pass pass) const {
    // The passes fetch the next stretch between them. A lone pass has nothing to hide the wait
    // behind, and only needs to run a little ahead of itself.
    const int64_t passes = ceil_div(rows, MaxRows);
    const uintptr_t ahead = uintptr_t(weights) + (passes == 1 ? 6144 : bytes);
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

// Calls body(stretch, spare) in the order of K for each block and panel. `spare` is memory of the
// thread's own, `spare_per_step` bytes for each step.
template <class Body>
void for_each_stretch(ThreadPool& pool, int64_t M, const void* data, int64_t panels, int64_t steps,
                      int64_t step_bytes, int64_t spare_per_step, Body body) {
  // A few passes are quickest over a stretch that stays in the L1 cache.
  constexpr int64_t kBlockRows = 192;
  const int64_t stretch_bytes = M > kTileRows && M <= 4 * kTileRows ? 20 << 10 : 192 << 10;
  const int64_t block_rows = round_up(ceil_div(M, ceil_div(M, kBlockRows)), kTileRows);
  const int64_t length =
      ceil_div(steps, ceil_div(steps * (step_bytes + spare_per_step), stretch_bytes));
  pool.for_each(ceil_div(M, block_rows) * panels, [&](int64_t task, Scratch& scratch) {
    const int64_t panel = task % panels, first_row = task / panels * block_rows;
    float* sums = scratch.get<float>(block_rows * kTileCols + ceil_div(length * spare_per_step, 4));
    for (int64_t step = 0; step < steps; step += length) {
      const int64_t count = std::min(length, steps - step);
      body(Stretch{.first_row = first_row,
                   .rows = std::min(block_rows, M - first_row),
                   .column = panel * kTileCols,
                   .first_step = step,
                   .steps = count,
                   .weights = (const char*)data + (panel * steps + step) * step_bytes,
                   .bytes = count * step_bytes,
                   .sums = sums,
                   .is_first = step == 0,
                   .is_last = step + count == steps},
           (char*)(sums + block_rows * kTileCols));
    }
  });
}

// Where a product goes: data [M, N], with the bias [N] added unless that is null.
template <class T, class Out>
struct Result {
  Out* data;
  int64_t N;
  const T* bias;

  // From the sums of some of the block's rows.
  __attribute__((noinline)) void write(const Stretch& s, int64_t first, int64_t count) const {
    const int64_t columns = std::min<int64_t>(N - s.column, kTileCols), stride = N;
    const float* sums = s.sums + first * kTileCols;
    Out* out = data + (s.first_row + first) * N + s.column;
    for (; count; count--, sums += kTileCols, out += stride) {
      if (columns == kTileCols && !bias) {
        UNROLL for (int c = 0; c < kTileCols; c += kLanes) store(out + c, load(sums + c));
        continue;
      }
      for (int64_t c = 0; c < columns; c += kLanes) {
        const Vec sum = load(sums + c);
        store(out + c, bias ? sum + load(bias + s.column + c, columns - c) : sum, columns - c);
      }
    }
  }
};
