// The Hadamard transform that goes before quantization.
#pragma once

#include <cmath>

#include "isa.h"

constexpr int64_t kHadamardSize = 64;

// The stages of the transform that stay within a vector, unscaled.
ALWAYS_INLINE Vec hadamard_of_lanes(Vec x) {
  UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
    const Vec signs = (lane_indices() & distance) != 0 ? splat(-1) : splat(1);
    x = mul_add(x, signs, swap_lanes(x, distance));
  }
  return x;
}

// The Hadamard transform of kHadamardSize values; it is its own inverse. Applied to both weights
// and input, it preserves their dot product and spreads an outlier over its neighbors. Without it,
// outliers set the scales, and the error in logprobs is over twice as large at 8 bits.
ALWAYS_INLINE void hadamard(Vec* values) {
  constexpr int kVecs = kHadamardSize / kLanes;
  UNROLL for (int i = 0; i < kVecs; i++) values[i] = hadamard_of_lanes(values[i] * 0.125f);
  UNROLL for (int distance = 1; distance < kVecs; distance *= 2)
      UNROLL for (int i = 0; i < kVecs; i++) if (!(i & distance)) {
    const Vec a = values[i], b = values[i + distance];
    values[i] = a + b, values[i + distance] = a - b;
  }
}

// Loads one group of a row, zero-padded after `count` values, and applies the Hadamard transform.
template <class T>
ALWAYS_INLINE void load_hadamard(Vec* out, const T* row, int64_t count, int64_t group) {
  for (int64_t k = 0; k < group; k += kHadamardSize) {
    Vec values[kHadamardSize / kLanes];
    if (k + kHadamardSize <= count) {
      UNROLL for (int i = 0; i < kHadamardSize / kLanes; i++) values[i] =
          load(row + k + i * kLanes);
    } else {
      T padded[kHadamardSize] = {};
      if (k < count) std::copy(row + k, row + count, padded);
      UNROLL for (int i = 0; i < kHadamardSize / kLanes; i++) values[i] = load(padded + i * kLanes);
    }
    hadamard(values);
    UNROLL for (int i = 0; i < kHadamardSize / kLanes; i++) out[k / kLanes + i] = values[i];
  }
}

// The transform of an attention head in place, in blocks of the largest power of two that divides
// `width`, which is a multiple of 16.
inline void transform_head(float* x, int64_t width) {
  const int64_t block = width & -width;
  const float scale = 1 / std::sqrt(float(block));
  for (int64_t i = 0; i < width; i += kLanes) store(x + i, hadamard_of_lanes(load(x + i) * scale));
  for (int64_t distance = kLanes; distance < block; distance *= 2)
    for (int64_t first = 0; first < width; first += 2 * distance)
      for (int64_t i = first; i < first + distance; i += kLanes) {
        const Vec a = load(x + i), b = load(x + i + distance);
        store(x + i, a + b), store(x + i + distance, a - b);
      }
}
