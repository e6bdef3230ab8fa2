// Norms and activations. References: rms_norm, add_rms_norm and silu_and_mul in reference.py.
// All are bound by memory: they compute in float32 and round once, at the store.
#pragma once

#include <cmath>

#include "thread_pool.h"

// A tensor [T, heads, D] whose heads are adjacent, and whose tokens may be further apart.
template <class T>
struct Heads {
  T* data;
  int64_t token_stride, count, D;

  T* at(int64_t token, int64_t head) const { return data + token * token_stride + head * D; }
};

template <class T, class In>
void normalize(T* out, const In* x, const T* weight, float eps, int64_t N) {
  Vec squares{};
  for (int64_t i = 0; i < N; i += kLanes) {
    Vec value = load(x + i, N - i);
    squares = mul_add(value, value, squares);
  }
  float scale = 1 / std::sqrt(sum_lanes(squares) / N + eps);
  for (int64_t i = 0; i < N; i += kLanes)
    store(out + i, load(x + i, N - i) * scale * load(weight + i, N - i), N - i);
}

template <class T>
void rms_norm(ThreadPool& pool, T* out, Heads<const T> x, const T* weight, float eps, int64_t M) {
  pool.for_each_row(M, x.count * x.D, [&](int64_t m) {
    for (int64_t head = 0; head < x.count; head++)
      normalize(out + (m * x.count + head) * x.D, x.at(m, head), weight, eps, x.D);
  });
}

// `residual` [M, N] gains x, or starts as x.
template <class T>
void add_rms_norm(ThreadPool& pool, T* out, float* residual, bool starts, Heads<const T> x,
                  const T* weight, float eps, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, N, [&](int64_t m) {
    float* sum = residual + m * N;
    for (int64_t i = 0; i < N; i += kLanes) {
      Vec value = load(x.at(m, 0) + i, N - i);
      store(sum + i, starts ? value : value + load(sum + i, N - i), N - i);
    }
    normalize(out + m * N, sum, weight, eps, N);
  });
}

// x has two heads: the gate, then what it gates.
template <class T>
void silu_and_mul(ThreadPool& pool, T* out, Heads<const T> x, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, 2 * N, [&](int64_t m) {
    for (int64_t i = 0; i < N; i += kLanes) {
      Vec gate = load(x.at(m, 0) + i, N - i), up = load(x.at(m, 1) + i, N - i);
      store(out + m * N + i, gate * sigmoid(gate) * up, N - i);
    }
  });
}
