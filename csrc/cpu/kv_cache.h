// The layout of the paged KV cache, and writing to it. Reference: rotate_and_cache.
//
// A block holds, for each KV head, pages of 16 tokens. A page stores its keys, then its values,
// each laid out as the right operand of its attention matmul (see tile.h):
//   keys   [D / depth][16 tokens][depth]
//   values [16 tokens / depth][D, padded to 16][depth]
// A page of latent attention stores only its keys. See latent.h. An int8 cache is in int8_cache.h.
#pragma once

#include "elementwise.h"
#include "tile.h"

constexpr int kPageTokens = 16;

template <class T>
struct KVCache {
  T* data;
  int64_t block_stride, block_size, D;
  int64_t latent_dim = 0;  // see AttentionSpec in types.py

  int64_t width() const { return round_up(D, 16); }
  int64_t half_page() const { return kPageTokens * width(); }
  int64_t page_size() const { return 2 * half_page(); }  // of a page that has values

  // The page that holds the token at `offset` in `block`.
  T* page(int64_t block, int64_t head, int64_t offset) const {
    int64_t index = head * ceil_div(block_size, kPageTokens) + offset / kPageTokens;
    return data + block * block_stride + index * (latent_dim ? 1 : 2) * half_page();
  }
  T& key(T* page, int64_t token, int64_t d) const {
    return page[(d / kDepth<T> * kPageTokens + token) * kDepth<T> + d % kDepth<T>];
  }
  T& value(T* page, int64_t token, int64_t d) const {
    return page[half_page() + (token / kDepth<T> * width() + d) * kDepth<T> + token % kDepth<T>];
  }

  // Copies one token to a page that has values.
  void copy_token(T* to, int64_t to_token, T* from, int64_t token) const {
    for (int64_t d = 0; d < D; d++) {
      key(to, to_token, d) = key(from, token, d);
      value(to, to_token, d) = latent_dim ? key(from, token, d) : value(from, token, d);
    }
  }

  // Copies four tokens to another page. Both `to_token` and `token` are multiples of four.
  void copy_quad(T* to, int64_t to_token, T* from, int64_t token) const {
    T *to_keys = &key(to, to_token, 0), *keys = &key(from, token, 0);
    for (int64_t d = 0; d < D; d += kDepth<T>)
      std::memcpy(to_keys + d * kPageTokens, keys + d * kPageTokens, 4 * kDepth<T> * sizeof(T));
    std::copy_n(&value(from, token, 0), 4 * width(), &value(to, to_token, 0));
  }
};

// bf16 values are read in token pairs, and 0 * NaN is NaN, so a pair's unwritten half is zeroed.
// Row m of M is this `token` of its page.
template <class T>
bool lacks_partner(int64_t token, const int32_t* slot_mapping, int64_t m, int64_t M) {
  return kDepth<T> == 2 && token % 2 == 0 &&
         (m + 1 == M || slot_mapping[m + 1] != slot_mapping[m] + 1);
}

// Applies RoPE to one head. cos_sin holds `half` cosines, then as many sines.
template <class T>
void rotate(T* out, const T* x, const float* cos_sin, int64_t half, int64_t D) {
  // Skip the one identity pair of a model without RoPE, since partial vector loads are slow.
  if (half == 1 && cos_sin[0] == 1 && cos_sin[1] == 0) half = 0;
  for (int64_t i = 0; i < half; i += kLanes) {
    int64_t left = half - i;
    Vec cos = load(cos_sin + i, left), sin = load(cos_sin + half + i, left);
    Vec a = load(x + i, left), b = load(x + half + i, left);
    store(out + i, a * cos - b * sin, left);
    store(out + half + i, b * cos + a * sin, left);
  }
  std::copy(x + 2 * half, x + D, out + 2 * half);
}

template <class T>
void rotate_queries(ThreadPool& pool, T* out, Heads<const T> q, const float* cos_sin,
                    int64_t rotary_dim, const int32_t* positions, int64_t M) {
  pool.for_each_row(M, q.count * q.D, [&](int64_t m) {
    const float* angles = cos_sin + positions[m] * rotary_dim;
    for (int64_t head = 0; head < q.count; head++)
      rotate(out + (m * q.count + head) * q.D, q.at(m, head), angles, rotary_dim / 2, q.D);
  });
}

template <class T, class C>
void rotate_and_cache(ThreadPool& pool, T* q_out, Heads<const T> q, Heads<const T> k,
                      Heads<const T> v, const float* cos_sin, int64_t rotary_dim,
                      const int32_t* positions, const int32_t* slot_mapping, KVCache<C> cache,
                      int64_t M) {
  const int64_t D = q.D, tokens_per_task = M > 64 ? kPageTokens : 4;
  pool.for_each(ceil_div(M, tokens_per_task), [&](int64_t task, Scratch& scratch) {
    float* spare = scratch.get<float>(2 * D + 32);
    T* key = (T*)(spare + D + 32);
    for (int64_t m = task * tokens_per_task; m < std::min(M, (task + 1) * tokens_per_task); m++) {
      const float* angles = cos_sin + positions[m] * rotary_dim;
      for (int64_t head = 0; head < q.count; head++)
        rotate(q_out + (m * q.count + head) * D, q.at(m, head), angles, rotary_dim / 2, D);
      if (slot_mapping[m] < 0) continue;

      const int64_t offset = slot_mapping[m] % cache.block_size, token = offset % kPageTokens;
      const bool clears_partner = lacks_partner<T>(token, slot_mapping, m, M);
      for (int64_t head = 0; head < k.count; head++) {
        C* page = cache.page(slot_mapping[m] / cache.block_size, head, offset);
        rotate(key, k.at(m, head), angles, rotary_dim / 2, D);
        if constexpr (std::is_same_v<C, int8_t>) {
          cache.write_token(page, token, key, v.at(m, head), spare);
        } else {
          T *keys = &cache.key(page, token, 0), *values = &cache.value(page, token, 0);
          for (int64_t d = 0; d < D; d += kDepth<T>)
            std::memcpy(keys + d * kPageTokens, key + d, sizeof(T) * kDepth<T>);
          const T* value = v.at(m, head);
          if constexpr (kDepth<T> == 1)
            std::copy_n(value, D, values);
          else
            for (int64_t d = 0; d < D; d++) values[d * kDepth<T>] = value[d];
          for (int64_t d = 0; clears_partner && d < D; d++) values[d * 2 + 1] = T{};
        }
      }
    }
  });
}
