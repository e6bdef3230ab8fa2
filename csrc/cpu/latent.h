// The cache of latent attention. Reference: rotate_and_cache_latent in reference.py.
//
// A token has one key, and its value is the start of that key. A page stores the keys alone, so
// attention lays them out as values when it reads them.
#pragma once

#include "kv_cache.h"

struct LatentRotation {
  const float *cos_sin, *query_scales;  // by position; the scales may be null
  const int32_t* positions;
  bool is_interleaved;

  // out = scale * (latent, then the rotated part). `spare` has room for twice that part.
  template <class T>
  void join(T* out, const T* latent, int64_t R, const T* part, int64_t P, int64_t m, float scale,
            float* spare) const {
    for (int64_t i = 0; i < R; i += kLanes) store(out + i, load(latent + i, R - i) * scale, R - i);
    float *x = spare, *halves = spare + P;
    convert(x, part, P);
    for (int64_t i = 0; i < P; i++) halves[is_interleaved ? i / 2 + i % 2 * (P / 2) : i] = x[i];
    rotate(x, halves, cos_sin + positions[m] * P, P / 2, P);
    for (int64_t i = 0; i < P; i += kLanes) store(out + R + i, load(x + i, P - i) * scale, P - i);
  }
};

template <class T>
void rotate_and_cache_latent(ThreadPool& pool, T* q_out, Heads<const T> q, Heads<const T> q_rope,
                             Heads<const T> latent, Heads<const T> k_rope, LatentRotation rotation,
                             const int32_t* slot_mapping, KVCache<T> cache, int64_t M) {
  const int64_t R = q.D, P = q_rope.D, D = R + P, tokens_per_task = M > 64 ? kPageTokens : 1;
  pool.for_each(ceil_div(M, tokens_per_task), [&](int64_t task, Scratch& scratch) {
    float* spare = scratch.get<float>(2 * P + D);
    T* key = (T*)(spare + 2 * P);
    for (int64_t m = task * tokens_per_task; m < std::min(M, (task + 1) * tokens_per_task); m++) {
      const float scale = rotation.query_scales ? rotation.query_scales[rotation.positions[m]] : 1;
      for (int64_t head = 0; head < q.count; head++)
        rotation.join(q_out + (m * q.count + head) * D, q.at(m, head), R, q_rope.at(m, head), P, m,
                      scale, spare);
      if (slot_mapping[m] < 0) continue;

      rotation.join(key, latent.at(m, 0), R, k_rope.at(m, 0), P, m, 1, spare);
      const int64_t offset = slot_mapping[m] % cache.block_size, token = offset % kPageTokens;
      T* keys = &cache.key(cache.page(slot_mapping[m] / cache.block_size, 0, offset), token, 0);
      const bool clears_partner = lacks_partner<T>(token, slot_mapping, m, M);
      for (int64_t d = 0; d < D; d += kDepth<T>) {
        std::memcpy(keys + d * kPageTokens, key + d, sizeof(T) * kDepth<T>);
        if (clears_partner) std::fill_n(keys + d * kPageTokens + kDepth<T>, kDepth<T>, T{});
      }
    }
  });
}

// Copies a latent page to an ordinary one, which has both keys and values: a transposition.
template <class T>
void expand_latent_page(const KVCache<T>& cache, T* to, T* from) {
  // A SIMD lane holds kDepth dimensions of one token.
  using Stored = std::conditional_t<sizeof(T) * kDepth<T> == 4, Bits, HalfBits>;
  constexpr int64_t kDims = kLanes * kDepth<T>;
  std::copy_n(from, cache.half_page(), to);
  int64_t d = 0;
  for (; d + kDims <= cache.latent_dim; d += kDims)
    for (int64_t token = 0; token < kPageTokens; token += kLanes) {
      const T* keys = &cache.key(to, token, d);
      Bits rows[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) rows[i] =
          __builtin_convertvector(read<Stored>(keys + i * kDepth<T> * kPageTokens), Bits);
      transpose(rows);
      T* values = &cache.value(to, token, d);
      const int64_t width = cache.width();
      UNROLL for (int t = 0; t < kLanes; t += kDepth<T>) {
        if constexpr (kDepth<T> == 1) {
          write(values + t * width, __builtin_convertvector(rows[t], Stored));
        } else {  // pairs of dimensions become pairs of tokens
          const Bits even = (rows[t] & 0xffff) | rows[t + 1] << 16;
          const Bits odd = rows[t] >> 16 | (rows[t + 1] & ~0xffffu);
          write(values + t * width, zip_lanes(even, odd, 0));
          write(values + t * width + kDims, zip_lanes(even, odd, kLanes / 2));
        }
      }
    }
  for (; d < cache.latent_dim; d++)
    for (int64_t token = 0; token < kPageTokens; token++)
      cache.value(to, token, d) = cache.key(to, token, d);
}
