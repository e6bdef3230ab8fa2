// The KV cache of --kv-cache-dtype int8. Reference: int8_cache.py.
//
// Each key and each value goes through a Hadamard transform, and is rounded to bytes with one
// scale. A page is laid out as the right operands of int8_attention.h:
//   keys   [width / 4][16 tokens][4], unsigned: each is stored plus 128
//   values [width / 16][16 tokens / 4][16][4], signed
//   the keys' scales, then the values' scales, float32 [16 tokens]
#pragma once

#include "hadamard.h"
#include "kv_cache.h"

// Products are summed as integers over a run of 32 dimensions or keys. A run has two halves, which
// dot_bytes sums apart, in 16 bits: the first two elements of every four, and the other two.
constexpr int kRunLength = 32, kRunVecs = kRunLength / kLanes;
using RunFloats = Vec[kRunVecs];

// The sum of a run's vectors x(0), x(1) and so on.
template <class Element>
ALWAYS_INLINE Vec sum_run(Element x) {
  Vec sum = x(0);
  UNROLL for (int i = 1; i < kRunVecs; i++) sum += x(i);
  return sum;
}

// From the result of sum_run: the larger of the two halves' sums, in every SIMD lane.
ALWAYS_INLINE Vec larger_half(Vec sum) {
  sum += swap_lanes(sum, 1);
  UNROLL for (int distance = 4; distance < kLanes; distance *= 2) sum += swap_lanes(sum, distance);
  return max(sum, swap_lanes(sum, 2));
}

// The larger Euclidean norm of the two halves of the run at x.
ALWAYS_INLINE float half_norm(const float* x) {
  auto square = [&](int i) { return load(x + i * kLanes) * load(x + i * kLanes); };
  return std::sqrt(larger_half(sum_run(square))[0]);
}

// Scales keep the norm of each half of a run below these. Rounding adds at most 2 to a norm, so by
// the Cauchy-Schwarz inequality, a half's dot product is at most 226 * 144, which fits in 16 bits.
constexpr float kKeyNorm = 224, kQueryNorm = 142;
constexpr float kSmallestScale = 1e-30f;  // so that zeros are not divided by zero

// Writes the transform of a head to `out`, padded with zeros to whole runs.
template <class T>
void load_transformed(float* out, const T* head, int64_t D) {
  for (int64_t d = 0; d < round_up(D, kRunLength); d += kLanes)
    store(out + d, d < D ? load(head + d, D - d) : Vec{});
  transform_head(out, round_up(D, 16));
}

// The largest magnitude, or NaN if x holds anything that is not finite.
inline float largest_magnitude(const float* x, int64_t count) {
  Vec top{}, zero{};
  for (int64_t i = 0; i < count; i += kLanes)
    top = max(top, abs(load(x + i))), zero = mul_add(load(x + i), Vec{}, zero);
  return max_lane(top) + sum_lanes(zero);
}

template <>
struct KVCache<int8_t> {
  int8_t* data;
  int64_t block_stride, block_size, D;
  int64_t latent_dim = 0;  // always 0

  int64_t width() const { return round_up(D, 16); }
  int64_t half_page() const { return kPageTokens * width(); }
  int64_t page_size() const { return 2 * (half_page() + kPageTokens * sizeof(float)); }

  int8_t* page(int64_t block, int64_t head, int64_t offset) const {
    int64_t index = head * ceil_div(block_size, kPageTokens) + offset / kPageTokens;
    return data + block * block_stride + index * page_size();
  }
  int8_t* key(int8_t* page, int64_t token, int64_t d) const {
    return page + (d / 4 * kPageTokens + token) * 4 + d % 4;
  }
  int8_t* value(int8_t* page, int64_t token, int64_t d) const {
    return page + half_page() + d / 16 * 256 + token / 4 * 64 + d % 16 * 4 + token % 4;
  }
  float* key_scales(int8_t* page) const { return (float*)(page + 2 * half_page()); }
  float* value_scales(int8_t* page) const { return key_scales(page) + kPageTokens; }

  // Quantizes one token into a page. `spare` has room for a head that is padded to whole runs.
  template <class T>
  void write_token(int8_t* page, int64_t token, const T* k, const T* v, float* spare) const {
    const int64_t count = width();
    char* bytes = (char*)spare;  // each store overwrites floats that were already read
    auto quantize = [&](float scale, int offset) {
      const float inverse = 1 / std::max(scale, kSmallestScale);
      for (int64_t d = 0; d < count; d += kLanes)
        store_bytes(bytes + d, nearest_byte(load(spare + d) * inverse) + offset);
      return scale;
    };
    load_transformed(spare, k, D);
    float scale = largest_magnitude(spare, count) / 127;
    for (int64_t d = 0; d < count; d += kRunLength)
      scale = std::max(scale, half_norm(spare + d) / kKeyNorm);
    key_scales(page)[token] = quantize(scale, 128);
    int8_t *keys = key(page, token, 0), *values = value(page, token, 0);
    for (int64_t d = 0; d < count; d += 4) std::memcpy(keys + d * kPageTokens, bytes + d, 4);

    load_transformed(spare, v, D);
    value_scales(page)[token] = quantize(largest_magnitude(spare, count) / 127, 0);
    for (int64_t d = 0; d < count; d += 16)
      UNROLL for (int i = 0; i < 16; i++) values[16 * d + 4 * i] = bytes[d + i];
  }

  void copy_token(int8_t* to, int64_t to_token, int8_t* from, int64_t token) const {
    int8_t *to_keys = key(to, to_token, 0), *to_values = value(to, to_token, 0);
    const int8_t *keys = key(from, token, 0), *values = value(from, token, 0);
    const int64_t count = width();
    for (int64_t d = 0; d < count; d += 4)
      std::memcpy(to_keys + d * kPageTokens, keys + d * kPageTokens, 4);
    for (int64_t d = 0; d < count; d += 16)
      UNROLL for (int i = 0; i < 64; i += 4) to_values[16 * d + i] = values[16 * d + i];
    key_scales(to)[to_token] = key_scales(from)[token];
    value_scales(to)[to_token] = value_scales(from)[token];
  }
};
