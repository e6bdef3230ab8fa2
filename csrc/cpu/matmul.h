// Blocking and threading of a matmul with a weight matrix, for every weight format.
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

// One task of a matmul: a block of input rows, and one panel of the weights.
struct Task {
  int64_t first_row, rows, column;
  int64_t panel;  // its index in the matrix
  float* sums;    // accumulators [rows][kTileCols]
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

// Calls body(task) for each block of rows and each panel.
template <class Body>
void for_each_task(ThreadPool& pool, InputRows M, int64_t panels, Body body) {
  const int64_t block_rows = round_up(ceil_div(M.most, ceil_div(M.most, kBlockRows)), kTileRows);
  const int64_t blocks = M.blocks.empty() ? ceil_div(M, block_rows) : M.blocks.size();
  pool.for_each(blocks * panels, [&](int64_t task, Scratch& scratch) {
    const int64_t panel = task % panels, index = task / panels, start = index * block_rows;
    const InputRows::Block block = M.blocks.empty()
                                       ? InputRows::Block{start, std::min(block_rows, M - start), 0}
                                       : M.blocks[index];
    body(Task{block.first_row, block.rows, panel * kTileCols, block.first_panel + panel,
              scratch.get<float>(block_rows * kTileCols)});
  });
}

// A matmul's output: data [M, N], plus the bias [N] unless that is null.
template <class T, class Out>
struct Result {
  Out* data;
  int64_t N;
  const T* bias;

  // Writes `count` rows of the task's accumulators, from row `first`, and adds the bias.
  __attribute__((noinline)) void write(const Task& s, int64_t first, int64_t count) const {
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
