// Mixture of experts (MoE). References: route and experts in reference.py.
//
// A pair is a token and one of its experts. Pairs are sorted by expert, so each of the two
// projections is one grouped matmul, in any weight format, which reads an expert's weights once. A
// token's results are summed in the order of expert ids, which keeps the layer batch-invariant.
#pragma once

#include <numeric>

#include "elementwise.h"
#include "matmul.h"

// Picks each token's top_k experts from logits [M, E]. Writes ids and softmax weights [M, top_k].
inline void route(ThreadPool& pool, int32_t* ids, float* weights, const float* logits, int64_t E,
                  int64_t top_k, bool normalizes, int64_t M) {
  pool.for_each_row(M, 8 * E, [&](int64_t m) {
    const float* scores = logits + m * E;
    int32_t* best = ids + m * top_k;
    for (int64_t e = 0; e < E; e++) {  // an insertion sort that keeps the first top_k
      int64_t place = std::min(e, top_k);
      for (; place && scores[e] > scores[best[place - 1]]; place--)
        if (place < top_k) best[place] = best[place - 1];
      if (place < top_k) best[place] = e;
    }
    auto odds = [&](int64_t e) { return std::exp(scores[e] - scores[best[0]]); };
    float total = 0;
    for (int64_t i = 0; i < (normalizes ? top_k : E); i++) total += odds(normalizes ? best[i] : i);
    for (int64_t i = 0; i < top_k; i++) weights[m * top_k + i] = odds(best[i]) / total;
  });
}

// The (token, expert) pairs of a step, sorted by expert and then by token. Pairs whose expert is on
// another rank (id -1) come first, and `elsewhere` counts them.
struct Routing {
  struct Pair {
    int32_t token, expert;
    float weight;
  };
  int64_t E, top_k, M, elsewhere;
  std::vector<Pair> pairs;
  std::vector<int32_t> places;  // [M, top_k]: each token's indices into `pairs`, ascending

  Routing(const int32_t* ids, const float* weights, int64_t E, int64_t top_k, int64_t M)
      : E(E), top_k(top_k), M(M), pairs(M * top_k), places(M * top_k) {
    std::vector<int32_t> next(E + 2);
    for (int64_t i = 0; i < M * top_k; i++) next[ids[i] + 2]++;
    elsewhere = next[1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (int64_t i = 0; i < M * top_k; i++)
      pairs[places[i] = next[ids[i] + 1]++] = {int32_t(i / top_k), ids[i], weights[i]};
    for (auto own = places.begin(); own != places.end(); own += top_k) std::sort(own, own + top_k);
  }
};

template <class T>
class Experts {
 public:
  // gate_up and down each take a callback, and call it with their matrix. The orders are null, or
  // the act-order [E, K]: the input index that each column of an expert's weights multiplies.
  template <class WithMatrix>
  void run(ThreadPool& pool, T* out, Heads<const T> x, const Routing& routing, WithMatrix gate_up,
           WithMatrix down, const int32_t* gate_up_orders, const int32_t* down_orders) {
    const int64_t H = x.D, count = routing.pairs.size();
    float* sums = sums_.get<float>(routing.M * H);
    auto is_here = [&](int64_t m, int64_t j) {
      return j >= 0 && routing.places[m * routing.top_k + j] >= routing.elsewhere;
    };
    for (int64_t m = 0; m < routing.M; m++)
      if (!is_here(m, routing.top_k - 1)) std::fill_n(out + m * H, H, T{});
    for (int64_t first = routing.elsewhere; first < count; first += kWave) {
      const auto wave = std::span(routing.pairs).subspan(first, std::min(kWave, count - first));
      const int64_t rows = wave.size();
      T* input = input_.get<T>(rows * H);
      pool.for_each_row(rows, H / 4 + 1, [&](int64_t r) {
        arrange(input + r * H, x.at(wave[r].token, 0), H, gate_up_orders, wave[r].expert);
      });

      const GroupedOutput<T> gated = multiply<T>(pool, input, wave, routing.E, gate_up);
      const int64_t inner = gated.N / 2;
      input = input_.get<T>(rows * inner);
      pool.for_each_row(rows, gated.N, [&](int64_t r) {
        T* gate = gated.row(r, wave[r].expert);
        for (int64_t i = 0; i < inner; i += kLanes) {
          const Vec g = load(gate + i, inner - i), up = load(gate + inner + i, inner - i);
          store(gate + i, g * sigmoid(g) * up, inner - i);
        }
        arrange(input + r * inner, gate, inner, down_orders, wave[r].expert);
      });

      const GroupedOutput<float> results = multiply<float>(pool, input, wave, routing.E, down);
      pool.for_each_row(routing.M, H * ceil_div(rows, routing.M), [&](int64_t m) {
        for (int64_t j = 0; j < routing.top_k; j++) {
          const int64_t r = routing.places[m * routing.top_k + j] - first;
          if (r < 0 || r >= rows) continue;
          const float* result = results.row(r, wave[r].expert);
          float* sum = sums + m * H;
          const bool has_begun = is_here(m, j - 1);
          for (int64_t i = 0; i < H; i += kLanes) {
            const Vec before = has_begun ? load(sum + i, H - i) : Vec{};
            store(sum + i, mul_add(load(result + i, H - i), splat(wave[r].weight), before), H - i);
          }
          if (j == routing.top_k - 1) convert(out + m * H, sum, H);
        }
      });
    }
  }

 private:
  static constexpr int64_t kWave = 1024;  // pairs per round, which bounds the scratch memory

  static void arrange(T* to, const T* row, int64_t K, const int32_t* orders, int64_t expert) {
    if (!orders) std::copy_n(row, K, to);
    for (int64_t k = 0; orders && k < K; k++) to[k] = row[orders[expert * K + k]];
  }

  // An expert's N outputs need not start at a panel boundary. The matmul then covers the whole
  // panels around them, and the outputs that belong to neighboring experts are ignored.
  template <class Out>
  struct GroupedOutput {
    Out* data;
    int64_t N, panels, all_panels;

    int64_t first_panel(int64_t expert) const {
      return std::min(expert * N / kTileCols, all_panels - panels);
    }
    Out* row(int64_t r, int64_t expert) const {
      return data + (r * panels - first_panel(expert)) * kTileCols + expert * N;
    }
  };

  template <class Out, class WithMatrix>
  GroupedOutput<Out> multiply(ThreadPool& pool, const T* input, std::span<const Routing::Pair> wave,
                              int64_t E, WithMatrix with_matrix) {
    GroupedOutput<Out> products;
    with_matrix([&](auto w) {
      const int64_t N = w.N / E, rows = wave.size();
      const int64_t panels = std::min(ceil_div(N, kTileCols) + (N % kTileCols > 0), w.panels());
      products = {output_.get<Out>(rows * panels * kTileCols), N, panels, w.panels()};
      blocks_.clear();
      for (int64_t r = 0; r < rows; r++) {
        if (!r || wave[r].expert != wave[r - 1].expert || blocks_.back().rows == kBlockRows)
          blocks_.push_back({r, 0, products.first_panel(wave[r].expert)});
        blocks_.back().rows++;
      }
      w.N = panels * kTileCols;
      linear(pool, Result<T, Out>{products.data, w.N, nullptr}, input, w.K, w, InputRows(blocks_));
    });
    return products;
  }

  Scratch input_, output_, sums_;
  std::vector<InputRows::Block> blocks_;
};
