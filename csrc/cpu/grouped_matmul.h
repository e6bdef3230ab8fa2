// A matmul whose matrix stacks one [N, K] for each group: an MoE's experts, or attention heads.
#pragma once

#include <vector>

#include "elementwise.h"
#include "matmul.h"

// A group's N outputs need not start at a panel boundary. The matmul then covers the whole panels
// around them, and the outputs that belong to neighboring groups are ignored.
template <class Out>
struct GroupedOutput {
  Out* data;
  int64_t N, panels, all_panels;

  int64_t first_panel(int64_t group) const {
    return std::min(group * N / kTileCols, all_panels - panels);
  }
  Out* row(int64_t r, int64_t group) const {
    return data + (r * panels - first_panel(group)) * kTileCols + group * N;
  }
};

template <class T>
class GroupedMatmul {
 public:
  static constexpr int64_t kWave = 1024;  // input rows per call, which bounds the scratch memory

  // Row r of the input uses the matrix of group_of(r). The result is valid until the next call.
  // `with_matrix` takes a callback, and calls it with the stacked matrix.
  template <class Out, class GroupOf, class WithMatrix>
  GroupedOutput<Out> multiply(ThreadPool& pool, const T* input, int64_t rows, GroupOf group_of,
                              int64_t groups, WithMatrix with_matrix) {
    GroupedOutput<Out> result;
    with_matrix([&](auto w) {
      const int64_t N = w.N / groups;
      const int64_t panels = std::min(ceil_div(N, kTileCols) + (N % kTileCols > 0), w.panels());
      result = {output_.get<Out>(rows * panels * kTileCols), N, panels, w.panels()};
      blocks_.clear();
      for (int64_t r = 0; r < rows; r++) {
        if (!r || group_of(r) != group_of(r - 1) || blocks_.back().rows == kBlockRows)
          blocks_.push_back({r, 0, result.first_panel(group_of(r))});
        blocks_.back().rows++;
      }
      w.N = panels * kTileCols;
      linear(pool, Result<T, Out>{result.data, w.N, nullptr}, input, w.K, w, InputRows(blocks_));
    });
    return result;
  }

  // out [M, heads, N], where each head has its own matrix. Reference: headwise_linear.
  template <class WithMatrix>
  void headwise(ThreadPool& pool, T* out, Heads<const T> x, WithMatrix with_matrix, int64_t M) {
    for (int64_t first = 0; first < M * x.count; first += kWave) {
      const int64_t rows = std::min(kWave, M * x.count - first);
      auto head = [&](int64_t r) { return (first + r) / M; };
      auto token = [&](int64_t r) { return (first + r) % M; };
      T* input = input_.get<T>(rows * x.D);
      pool.for_each_row(rows, x.D / 4 + 1, [&](int64_t r) {
        std::copy_n(x.at(token(r), head(r)), x.D, input + r * x.D);
      });
      const auto result = multiply<T>(pool, input, rows, head, x.count, with_matrix);
      const int64_t N = result.N;
      pool.for_each_row(rows, N / 4 + 1, [&](int64_t r) {
        std::copy_n(result.row(r, head(r)), N, out + (token(r) * x.count + head(r)) * N);
      });
    }
  }

 private:
  Scratch input_, output_;
  std::vector<InputRows::Block> blocks_;
};
