// A token's several residual streams. References: kernels/hyper_connection.py.
#pragma once

#include "elementwise.h"

// streams [M, C, N] += x * 2 * sigmoid(gates / C). x has one head or C, and gates may be null.
// If `starts`, the streams count as zero.
template <class T>
void add_to_streams(ThreadPool& pool, float* streams, bool starts, int64_t C, Heads<const T> x,
                    Heads<const T> gates, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, C * N, [&](int64_t m) {
    for (int64_t c = 0; c < C; c++) {
      const Vec factor =
          gates.data ? 2.f * sigmoid(splat(load(gates.at(m, 0) + c, 1)[0] / C)) : splat(1);
      const T* own = x.at(m, c % x.count);
      float* stream = streams + (m * C + c) * N;
      for (int64_t i = 0; i < N; i += kLanes) {
        const Vec before = starts ? Vec{} : load(stream + i, N - i);
        store(stream + i, mul_add(load(own + i, N - i), factor, before), N - i);
      }
    }
  });
}

// out [M, N] = the mean over the streams of x * sigmoid(gates).
template <class T>
void mix_streams(ThreadPool& pool, T* out, Heads<const T> x, Heads<const T> gates, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, 2 * x.count * N, [&](int64_t m) {
    for (int64_t i = 0; i < N; i += kLanes) {
      Vec sum{};
      for (int64_t c = 0; c < x.count; c++)
        sum = mul_add(load(x.at(m, c) + i, N - i), sigmoid(load(gates.at(m, c) + i, N - i)), sum);
      store(out + m * N + i, sum / float(x.count), N - i);
    }
  });
}

// out [M, C, N] = value [M, N], gated for each stream by how well its query matches its key.
template <class T>
void gate_by_match(ThreadPool& pool, T* out, Heads<const T> value, Heads<const T> q,
                   Heads<const T> k, int64_t M) {
  const int64_t N = q.D;
  pool.for_each_row(M, 2 * q.count * N, [&](int64_t m) {
    for (int64_t c = 0; c < q.count; c++) {
      Vec sum{};
      for (int64_t i = 0; i < N; i += kLanes)
        sum = mul_add(load(q.at(m, c) + i, N - i), load(k.at(m, c) + i, N - i), sum);
      const float score = sum_lanes(sum) / std::sqrt(float(N));
      const float sign = (score > 0) - (score < 0);
      const Vec gate = sigmoid(splat(sign * std::sqrt(std::max(std::abs(score), 1e-6f))));
      for (int64_t i = 0; i < N; i += kLanes)
        store(out + (m * q.count + c) * N + i, load(value.at(m, 0) + i, N - i) * gate, N - i);
    }
  });
}
