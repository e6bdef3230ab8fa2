// Recurrent layers. Each has a reference of the same name in kernels/recurrent.py.
//
// One float32 recurrence runs token by token in prefill, decode and verification. So a state
// depends on the tokens alone, and not on how they were cut into steps.
#pragma once

#include <cmath>
#include <vector>

#include "elementwise.h"

// One request's tokens in a step.
struct Span {
  int64_t index, slot, row, count, start;  // `start` is the position of the token in `row`
};

struct Requests {
  const int32_t *query_start, *seq_lens, *slots;
  int64_t count;

  // Padding requests have no tokens, and must not touch the state of slot 0.
  std::vector<Span> spans() const {
    std::vector<Span> found;
    for (int64_t s = 0; s < count; s++)
      if (const int64_t n = query_start[s + 1] - query_start[s])
        found.push_back({s, slots[s], query_start[s], n, seq_lens[s] - n});
    return found;
  }
};

// [slots, length, width]. A position's row is at position % length.
template <class T>
struct Ring {
  T* data;
  int64_t slot_stride, length, width;

  T* at(int64_t slot, int64_t position) const {
    return data + slot * slot_stride + position % length * width;
  }
};

constexpr int kMaxConvWidth = 16;  // MAX_CONV_WIDTH in kernels/types.py

// out [M, C] = the depthwise convolution of x with weight [W, C], plus `bias` unless that is null.
template <class T>
void causal_conv(ThreadPool& pool, T* out, Heads<const T> x, const float* weight, int64_t W,
                 const float* bias, bool applies_silu, Ring<T> ring, Requests requests) {
  constexpr int64_t kChannels = 1024;  // of one task
  const std::vector<Span> spans = requests.spans();
  const int64_t C = x.D, parts = ceil_div(C, kChannels);
  pool.for_each(spans.size() * parts, [&](int64_t task, Scratch&) {
    const Span span = spans[task % spans.size()];
    const int64_t low = task / spans.size() * kChannels, high = std::min(C, low + kChannels);
    for (int64_t t = 0; t < span.count; t++) {
      const T* taps[kMaxConvWidth];
      const int64_t first = std::max<int64_t>(0, W - 1 - span.start - t);  // none before position 0
      for (int64_t j = first; j < W; j++) {
        const int64_t i = t + j - (W - 1);
        taps[j] = i < 0 ? ring.at(span.slot, span.start + i) : x.at(span.row + i, 0);
      }
      for (int64_t c = low; c < high; c += kLanes) {
        prefetch(uintptr_t(taps[W - 1] + c) + 2 * x.token_stride * sizeof(T));
        Vec sum = bias ? load(bias + c, C - c) : Vec{};
        for (int64_t j = first; j < W; j++)
          sum = mul_add(load(taps[j] + c, C - c), load(weight + j * C + c, C - c), sum);
        store(out + (span.row + t) * C + c, applies_silu ? sum * sigmoid(sum) : sum, C - c);
      }
    }
    for (int64_t t = std::max<int64_t>(0, span.count - ring.length); t < span.count; t++)
      std::copy_n(x.at(span.row + t, 0) + low, high - low,
                  ring.at(span.slot, span.start + t) + low);
  });
}

// A head's state is stored as strips [key_dim][kStripCols]. Its value columns are independent, so
// a task keeps one strip in the L1 cache while it loops over the tokens.
constexpr int kStripVecs = 4, kStripCols = kStripVecs * kLanes;

// Keeps the inputs of draft tokens, for the next step to replay. A row holds all the parts.
template <class T>
void log_drafts(Ring<T> log, const std::vector<Span>& spans, const int32_t* num_drafts,
                std::initializer_list<Heads<const T>> parts) {
  for (const Span& span : spans)
    for (int64_t t = span.count - num_drafts[span.index]; t < span.count; t++) {
      T* row = log.at(span.slot, span.start + t);
      for (const auto& part : parts) row = std::copy_n(part.at(span.row + t, 0), part.D, row);
    }
}

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

template <class T>
struct GatedDeltaRule {
  T* out;                    // [M, value heads, value_dim]
  Heads<const T> qkv, b, a;  // each as one head
  const float *a_log, *dt_bias;
  float* state;
  int64_t slot_stride;
  Ring<T> draft_log;  // a row holds a token's qkv, b and a
  const int32_t *num_replayed, *num_drafts;
  int64_t key_heads, key_dim, value_dim;

  void run(ThreadPool& pool, Requests requests) const {
    const std::vector<Span> spans = requests.spans();
    const int64_t heads = b.D, strips = ceil_div(value_dim, kStripCols);
    log_drafts(draft_log, spans, num_drafts, {qkv, b, a});
    pool.for_each(spans.size() * heads * strips, [&](int64_t task, Scratch& scratch) {
      const Span& span = spans[task / (heads * strips)];
      const int64_t own = task % (heads * strips);
      float* strip = state + span.slot * slot_stride + own * key_dim * kStripCols;
      scan(span, own / strips, own % strips * kStripCols, strip, scratch);
    });
  }

 private:
  struct Token {
    float *q, *k;  // not normalized: the two scales do that
    float q_scale, k_scale, decay, beta;
    Vec v[kStripVecs];
  };

  // Runs one strip over the accepted draft tokens of the last step, and then over the new tokens.
  void scan(const Span& span, int64_t head, int64_t column, float* stored, Scratch& scratch) const {
    const int64_t size = key_dim * kStripCols, first = -num_replayed[span.index];
    const int64_t first_draft = span.count - num_drafts[span.index];
    float* trial = scratch.get<float>(size + 4 * key_dim);  // the state after draft tokens
    Token now{trial + size, trial + size + key_dim}, next{now.k + key_dim, now.k + 2 * key_dim};
    if (span.start + first == 0) std::fill_n(stored, size, 0.f);

    read_token(now, span, first, head, column);
    Vec recalled[kStripVecs] = {};  // k^T S, the value that the state holds for this token's key
    for (int64_t i = 0; i < key_dim; i++) UNROLL for (int j = 0; j < kStripVecs; j++) {
        const float* cell = stored + i * kStripCols + j * kLanes;
        prefetch(uintptr_t(cell) + 2048);
        recalled[j] = mul_add(load(cell), splat(now.k[i]), recalled[j]);
      }
    const float* from = stored;
    for (int64_t t = first; t < span.count; t++) {
      const bool is_last = t + 1 == span.count;
      if (!is_last) read_token(next, span, t + 1, head, column);
      const float *q = now.q, *k = now.k, *next_k = is_last ? k : next.k;
      const Vec decay = splat(now.decay);
      Vec delta[kStripVecs], result[kStripVecs] = {};
      UNROLL for (int j = 0; j < kStripVecs; j++) {
        delta[j] = (now.v[j] - recalled[j] * (now.decay * now.k_scale)) * (now.beta * now.k_scale);
        recalled[j] = Vec{};
      }
      // One pass updates the state, reads it for q, and reads it for the next token's key.
      float* to = t < first_draft ? stored : trial;
      for (int64_t i = 0; i < key_dim; i++) {
        const Vec key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
        UNROLL for (int j = 0; j < kStripVecs; j++) {
          const int64_t cell = i * kStripCols + j * kLanes;
          const Vec value = mul_add(key, delta[j], load(from + cell) * decay);
          store(to + cell, value);
          result[j] = mul_add(value, query, result[j]);
          recalled[j] = mul_add(value, next_key, recalled[j]);
        }
      }
      UNROLL for (int j = 0; j < kStripVecs; j++) {
        const int64_t c = column + j * kLanes;
        if (t >= 0 && c < value_dim)
          store(out + ((span.row + t) * b.D + head) * value_dim + c, result[j] * now.q_scale,
                value_dim - c);
      }
      from = to;
      std::swap(now, next);
    }
  }

  // Token t of the span. Below 0, it is an accepted draft token, and comes from the log.
  void read_token(Token& token, const Span& span, int64_t t, int64_t head, int64_t column) const {
    const T* row = t < 0 ? draft_log.at(span.slot, span.start + t) : qkv.at(span.row + t, 0);
    const T* betas = t < 0 ? row + qkv.D : b.at(span.row + t, 0);
    const T* steps = t < 0 ? betas + b.D : a.at(span.row + t, 0);
    const T* q = row + head / (b.D / key_heads) * key_dim;
    token.q_scale = unit_scale(token.q, q) / std::sqrt(float(key_dim));
    token.k_scale = unit_scale(token.k, q + key_heads * key_dim);
    const T* v = row + 2 * key_heads * key_dim + head * value_dim;
    UNROLL for (int j = 0; j < kStripVecs; j++) {
      const int64_t c = column + j * kLanes;
      token.v[j] = c < value_dim ? load_ahead(v + c, value_dim - c) : Vec{};
    }
    token.decay = std::exp(-std::exp(a_log[head]) * softplus(scalar(steps + head) + dt_bias[head]));
    token.beta = 1 / (1 + std::exp(-scalar(betas + head)));
  }

  // Converts a head to float32, and returns the factor that L2-normalizes it.
  float unit_scale(float* to, const T* x) const {
    Vec squares{};
    for (int64_t i = 0; i < key_dim; i += kLanes) {
      const Vec value = load_ahead(x + i, key_dim - i);
      store(to + i, value, key_dim - i);
      squares = mul_add(value, value, squares);
    }
    return 1 / std::sqrt(sum_lanes(squares) + 1e-6f);
  }

  // Tokens lie too far apart for the hardware prefetcher, so this also fetches a later one's.
  Vec load_ahead(const T* x, int64_t count) const {
    prefetch(uintptr_t(x) + 2 * qkv.token_stride * sizeof(T));
    return load(x, count);
  }

  static float scalar(const T* x) { return load(x, 1)[0]; }
};

// Mamba2. A head's state is in strips too, whose rows are the state_dim of B and C.
template <class T>
struct SelectiveScan {
  T* out;                  // [M, heads, head_dim]
  Heads<const T> xbc, dt;  // each as one head
  const float *a_log, *dt_bias, *skip;
  float* state;
  int64_t slot_stride;
  Ring<T> draft_log;  // a row holds a token's xbc and dt
  const int32_t *num_replayed, *num_drafts;
  int64_t groups, state_dim, head_dim;

  void run(ThreadPool& pool, Requests requests) const {
    const std::vector<Span> spans = requests.spans();
    const int64_t heads = dt.D, strips = ceil_div(head_dim, kStripCols);
    log_drafts(draft_log, spans, num_drafts, {xbc, dt});
    pool.for_each(spans.size() * heads * strips, [&](int64_t task, Scratch& scratch) {
      const Span& span = spans[task / (heads * strips)];
      const int64_t own = task % (heads * strips);
      float* strip = state + span.slot * slot_stride + own * state_dim * kStripCols;
      scan(span, own / strips, own % strips * kStripCols, strip, scratch);
    });
  }

 private:
  // Runs one strip over the accepted draft tokens of the last step, and then over the new tokens.
  void scan(const Span& span, int64_t head, int64_t column, float* stored, Scratch& scratch) const {
    const int64_t N = state_dim, size = N * kStripCols, first = -num_replayed[span.index];
    const int64_t first_draft = span.count - num_drafts[span.index];
    const int64_t b_offset = dt.D * head_dim + head / (dt.D / groups) * N;
    const float rate = std::exp(a_log[head]);
    float* trial = scratch.get<float>(size + 2 * N);  // the state after draft tokens
    float *b = trial + size, *c = b + N;
    if (span.start + first == 0) std::fill_n(stored, size, 0.f);

    const float* from = stored;
    for (int64_t t = first; t < span.count; t++) {
      // Below 0, t is an accepted draft token, and comes from the log.
      const T* row = t < 0 ? draft_log.at(span.slot, span.start + t) : xbc.at(span.row + t, 0);
      const T* steps = t < 0 ? row + xbc.D : dt.at(span.row + t, 0);
      prefetch(uintptr_t(steps + head) + 2 * dt.token_stride * sizeof(T));
      const float step = softplus(load(steps + head, 1)[0] + dt_bias[head]);
      const Vec decay = splat(std::exp(-rate * step));
      for (int64_t i = 0; i < N; i += kLanes) {
        store(b + i, load_ahead(row + b_offset + i, N - i), N - i);
        store(c + i, load_ahead(row + b_offset + groups * N + i, N - i), N - i);
      }
      Vec update[kStripVecs], result[kStripVecs];
      UNROLL for (int j = 0; j < kStripVecs; j++) {
        const int64_t p = column + j * kLanes;
        const Vec x = p < head_dim ? load_ahead(row + head * head_dim + p, head_dim - p) : Vec{};
        update[j] = x * step, result[j] = x * skip[head];
      }
      float* to = t < first_draft ? stored : trial;
      for (int64_t i = 0; i < N; i++) {
        const Vec b_i = splat(b[i]), c_i = splat(c[i]);
        UNROLL for (int j = 0; j < kStripVecs; j++) {
          const int64_t cell = i * kStripCols + j * kLanes;
          if (t == first) prefetch(uintptr_t(from + cell) + 2048);
          const Vec value = mul_add(b_i, update[j], load(from + cell) * decay);
          store(to + cell, value);
          result[j] = mul_add(value, c_i, result[j]);
        }
      }
      UNROLL for (int j = 0; j < kStripVecs; j++) {
        const int64_t p = column + j * kLanes;
        if (t >= 0 && p < head_dim)
          store(out + ((span.row + t) * dt.D + head) * head_dim + p, result[j], head_dim - p);
      }
      from = to;
    }
  }

  // Tokens lie too far apart for the hardware prefetcher, so this also fetches a later one's.
  Vec load_ahead(const T* x, int64_t count) const {
    prefetch(uintptr_t(x) + 2 * xbc.token_stride * sizeof(T));
    return load(x, count);
  }
};
