// Norms and activations. Each has a reference of the same name in reference.py.
// All are memory-bound. They compute in float32 and round once, at the store.
#pragma once

#include <cmath>

#include "thread_pool.h"

// A view [T, heads, D] in which a token's heads are contiguous, and tokens have any stride.
template <class T>
struct Heads {
  T* data;
  int64_t token_stride, count, D;

  T* at(int64_t token, int64_t head) const { return data + token * token_stride + head * D; }
};

template <class T, class In>
void normalize(T* out, const In* x, const float* weight, float eps, int64_t N) {
  Vec squares{};
  for (int64_t i = 0; i < N; i += kLanes) {
    Vec value = load(x + i, N - i);
    squares = mul_add(value, value, squares);
  }
  float scale = 1 / std::sqrt(sum_lanes(squares) / N + eps);
  for (int64_t i = 0; i < N; i += kLanes)
    store(out + i, load(x + i, N - i) * scale * load(weight + i, N - i), N - i);
}

// With a `weight_stride` of 0, all heads share one weight.
template <class T, class In = T>
void rms_norm(ThreadPool& pool, T* out, Heads<const std::type_identity_t<In>> x,
              const float* weight, float eps, int64_t M, int64_t weight_stride = 0) {
  pool.for_each_row(M, x.count * x.D, [&](int64_t m) {
    for (int64_t head = 0; head < x.count; head++)
      normalize(out + (m * x.count + head) * x.D, x.at(m, head), weight + head * weight_stride, eps,
                x.D);
  });
}

// sum += x, or sum = x if `starts`.
template <class T>
void accumulate(float* sum, bool starts, const T* x, int64_t N) {
  for (int64_t i = 0; i < N; i += kLanes) {
    Vec value = load(x + i, N - i);
    store(sum + i, starts ? value : value + load(sum + i, N - i), N - i);
  }
}

// Adds x to `residual` [M, N] (or sets it to x, if `starts`), and writes its RMSNorm to `out`.
template <class T>
void add_rms_norm(ThreadPool& pool, T* out, float* residual, bool starts, Heads<const T> x,
                  const float* weight, float eps, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, N, [&](int64_t m) {
    accumulate(residual + m * N, starts, x.at(m, 0), N);
    normalize(out + m * N, residual + m * N, weight, eps, N);
  });
}

// As add_rms_norm, for LayerNorm. With `replaces` (post-norm), the output also goes to `residual`.
template <class T>
void add_layer_norm(ThreadPool& pool, T* out, float* residual, bool starts, Heads<const T> x,
                    const float* weight, const float* bias, float eps, bool replaces, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, N, [&](int64_t m) {
    float* sum = residual + m * N;
    accumulate(sum, starts, x.at(m, 0), N);
    Vec total{}, squares{};
    for (int64_t i = 0; i < N; i += kLanes) total += load(sum + i, N - i);
    const float mean = sum_lanes(total) / N;
    for (int64_t i = 0; i < N; i += kLanes) {
      Vec centred = load(sum + i, N - i, mean) - mean;
      squares = mul_add(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / N + eps);
    for (int64_t i = 0; i < N; i += kLanes) {
      const int64_t left = N - i;
      Vec value = mul_add((load(sum + i, left) - mean) * scale, load(weight + i, left),
                          load(bias + i, left));
      store(out + m * N + i, value, left);
      if (replaces) store(sum + i, value, left);
    }
  });
}

// out = x * scale, plus `other` [M, N] unless that is null.
template <class T>
void scale_and_add(ThreadPool& pool, T* out, Heads<const T> x, float scale, const T* other,
                   int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, N, [&](int64_t m) {
    for (int64_t i = 0; i < N; i += kLanes) {
      Vec addend = other ? load(other + m * N + i, N - i) : Vec{};
      store(out + m * N + i, mul_add(load(x.at(m, 0) + i, N - i), splat(scale), addend), N - i);
    }
  });
}

// out = x, plus `residual` [M, N] unless that is null.
template <class T>
void write_sum(ThreadPool& pool, Heads<T> out, Heads<const T> x, const float* residual, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, N, [&](int64_t m) {
    for (int64_t i = 0; i < N; i += kLanes) {
      Vec addend = residual ? load(residual + m * N + i, N - i) : Vec{};
      store(out.at(m, 0) + i, load(x.at(m, 0) + i, N - i) + addend, N - i);
    }
  });
}

// In place, residual [M, N] becomes (x + residual) * scale.
template <class T>
void scale_residual(ThreadPool& pool, float* residual, Heads<const T> x, float scale, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, N, [&](int64_t m) {
    float* sum = residual + m * N;
    for (int64_t i = 0; i < N; i += kLanes)
      store(sum + i, (load(x.at(m, 0) + i, N - i) + load(sum + i, N - i)) * scale, N - i);
  });
}

// out = silu(gate) * up. x is viewed as two heads: gate, then up.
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

// In the order of EXPERT_ACTIVATIONS in types.py. Only experts.h has the last one.
enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kClampedSwiglu };

// The standard normal CDF, by Abramowitz and Stegun's formula 7.1.26. The error is within 2e-7.
ALWAYS_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1.f / mul_add(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  static constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Vec p = splat(1.061405429f);
  UNROLL for (int i = 0; i < 4; i++) p = mul_add(p, t, splat(kTerms[i]));
  const Vec tail = 0.5f * p * t * exp2(x * x * (-0.5f * kLog2e));
  return x < 0.f ? tail : 1.f - tail;
}

ALWAYS_INLINE Vec activated(Vec x, Activation kind) {
  if (kind == Activation::kRelu) return max(Vec{}, x);
  if (kind == Activation::kRelu2) return max(Vec{}, x) * max(Vec{}, x);
  if (kind == Activation::kGelu) return x * normal_cdf(x);
  // (1 + tanh(y)) / 2 is sigmoid(2y).
  const Vec y = x * mul_add(x * x, splat(0.044715f * 1.59576912f), splat(1.59576912f));
  return x * sigmoid(kind == Activation::kGeluTanh ? y : x);
}

// Activates x's first head. If x has a second head (a gated MLP), multiplies the result by it.
template <class T>
void activate(ThreadPool& pool, T* out, Heads<const T> x, Activation kind, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, 2 * N, [&](int64_t m) {
    int64_t i = 0;
    if (kind == Activation::kGelu && x.count == 1) {  // fast path for encoders' ungated GELU
      const T* from = x.at(m, 0);
      for (T* to = out + m * N; i + kLanes <= N; i += kLanes)
        store(to + i, activated(load(from + i), Activation::kGelu));
    }
    for (; i < N; i += kLanes) {
      Vec value = activated(load(x.at(m, 0) + i, N - i), kind);
      store(out + m * N + i, x.count == 2 ? value * load(x.at(m, 1) + i, N - i) : value, N - i);
    }
  });
}

enum class Gate { kSigmoid, kSilu, kIdentity };  // in the order of GATES in types.py

// out = x * the activated `gates` [M, N or 1], plus `other` [M, N] unless that is null.
template <class T>
void gate(ThreadPool& pool, T* out, Heads<const T> x, Heads<const T> gates, Gate kind,
          const T* other, int64_t M) {
  const int64_t N = x.D;
  pool.for_each_row(M, 2 * N, [&](int64_t m) {
    const T* own = gates.at(m, 0);
    auto activated = [&](Vec g) {
      if (kind == Gate::kIdentity) return g;
      return kind == Gate::kSilu ? g * sigmoid(g) : sigmoid(g);
    };
    const Vec shared = activated(splat(load(own, 1)[0]));
    for (int64_t i = 0; i < N; i += kLanes) {
      const Vec factor = gates.D == 1 ? shared : activated(load(own + i, N - i));
      const Vec addend = other ? load(other + m * N + i, N - i) : Vec{};
      store(out + m * N + i, mul_add(load(x.at(m, 0) + i, N - i), factor, addend), N - i);
    }
  });
}

// In place, logits [M, V] become cap * tanh(logit / cap).
inline void soft_cap(ThreadPool& pool, float* logits, float cap, int64_t V, int64_t M) {
  pool.for_each_row(M, V, [&](int64_t m) {
    for (float *x = logits + m * V, *end = x + V; x < end; x += kLanes) {
      const Vec value = load(x, end - x);
      store(x, value == value ? cap * (2 * sigmoid(value * (2 / cap)) - 1) : value, end - x);
    }
  });
}
