// Blocking, threading and prefetching of a matmul with a weight matrix, for every weight format.
//
// A matrix [N, K] is packed in panels of kTileCols outputs, and a panel is a sequence of
// equal-sized steps along K. A matmul then reads the weights sequentially, once. It is memory-bound
// for a few input rows, and compute-bound for many.
#pragma once

#include <span>

#include "thread_pool.h"
#include "tile.h"

// The cache lines of weights that a register tile reads per step.
constexpr int kLinesPerStep = ceil_div(kTileCols * 4, 64);

// Prefetches a memory range incrementally, interleaved with the arithmetic.
struct Prefetcher {
  uintptr_t next;
  int64_t stride;

  template <int Count>
  ALWAYS_INLINE void advance() {
    UNROLL for (int i = 0; i < Count; i++) prefetch(next), next += stride;
  }
};

// One cache block of a matmul: a block of input rows, and a slice along K of one weight panel.
struct KSlice {
  int64_t first_row, rows, column, first_step, steps;
  const char* weights;
  int64_t bytes;
  float* sums;  // accumulators [rows][kTileCols], carried from one K slice of a panel to the next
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

constexpr int64_t kBlockRows = 192;  // the most input rows in one block

// The input rows of a matmul. Usually just a count, and all rows use the same matrix. In a grouped
// matmul (MoE), each block of rows uses its own range of the stacked matrix's panels, from
// `first_panel`.
struct InputRows {
  struct Block {
    int64_t first_row, rows, first_panel;
  };
  int64_t count, most;  // `most`: the most rows that any one matrix is multiplied by
  std::span<const Block> blocks;

  InputRows(int64_t count) : count(count), most(count) {}
  InputRows(std::span<const Block> blocks) : count(0), most(0), blocks(blocks) {
    for (const Block& block : blocks) count += block.rows, most = std::max(most, block.rows);
  }
  operator int64_t() const { return count; }
};

// Calls body(slice, spare) for each block of rows and each panel, in the order of K. `spare` is
// thread-local scratch of `spare_per_step` bytes per step.
template <class Body>
void for_each_k_slice(ThreadPool& pool, InputRows M, const void* data, int64_t panels,
                      int64_t steps, int64_t step_bytes, int64_t spare_per_step, Body body) {
  const int64_t block_rows = round_up(ceil_div(M.most, ceil_div(M.most, kBlockRows)), kTileRows);
  const int64_t blocks = M.blocks.empty() ? ceil_div(M, block_rows) : M.blocks.size();
  auto length_for = [&](int64_t bytes) {
    return ceil_div(steps, ceil_div(steps * (step_bytes + spare_per_step), bytes));
  };
  const int64_t short_length = length_for(20 << 10), long_length = length_for(192 << 10);
  pool.for_each(blocks * panels, [&](int64_t task, Scratch& scratch) {
    const int64_t panel = task % panels, index = task / panels, start = index * block_rows;
    const InputRows::Block block = M.blocks.empty()
                                       ? InputRows::Block{start, std::min(block_rows, M - start), 0}
                                       : M.blocks[index];
    // With only a few passes, a K slice that fits the L1 cache is fastest.
    const int64_t length =
        block.rows > kTileRows && block.rows <= 4 * kTileRows ? short_length : long_length;
    float* sums = scratch.get<float>(block_rows * kTileCols + ceil_div(length * spare_per_step, 4));
    for (int64_t step = 0; step < steps; step += length) {
      const int64_t count = std::min(length, steps - step);
      body(KSlice{.first_row = block.first_row,
                  .rows = block.rows,
                  .column = panel * kTileCols,
                  .first_step = step,
                  .steps = count,
                  .weights =
                      (const char*)data + ((block.first_panel + panel) * steps + step) * step_bytes,
                  .bytes = count * step_bytes,
                  .sums = sums,
                  .is_first = step == 0,
                  .is_last = step + count == steps},
           (char*)(sums + block_rows * kTileCols));
    }
  });
}

// A matmul's output: data [M, N], plus the bias [N] unless that is null.
template <class T, class Out>
struct Result {
  Out* data;
  int64_t N;
  const T* bias;

  // Writes `count` rows of the slice's accumulators, from row `first`, and adds the bias.
  __attribute__((noinline)) void write(const KSlice& s, int64_t first, int64_t count) const {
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
