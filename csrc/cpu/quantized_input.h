// Quantizes the input rows of a matmul with a QuantizedMatrix to int8.
//
// A row is cut into runs of 16 to 256 values. A run has one scale and lies in one group of the
// weights, so its dot product is exact in integers.
#pragma once

#include "quantized_matrix.h"

// A quantized row stores, for each run, this header and then the int8 values.
struct InputRun {
  int32_t start;  // the accumulator's first value, which cancels the center of the weights' bytes
  float scale;
  float bias;   // cancels kMagic
  float total;  // the sum of the quantized values, which multiplies the weights' offset
};

// The bits of this float, plus an integer below 2^22, are those of their sum as a float. So an
// accumulator that starts there is converted and scaled by one multiply-add.
constexpr float kMagic = 0x1.8p23f;

// How this instruction set multiplies a scheme. It never depends on the number of rows.
struct Arithmetic {
  bool expands_levels;  // a group's levels are applied to its codes first, which gives bytes
  bool is_narrow;       // products are added up in 16 bits
  int center;
  int64_t run;

  explicit Arithmetic(const QuantizedMatrix& w) {
    expands_levels = w.has_levels() && !kMultipliesPairs;
    center = center_of(expands_levels ? Code::kInt8 : w.code);
    is_narrow = kMultipliesPairs && center < 128;
    // Longer runs are faster, as each ends with float arithmetic. But without a Hadamard transform,
    // one outlier leaves the rest of its run few levels.
    run = expands_levels ? w.step
          : w.is_rotated ? w.step_group
                         : std::min<int64_t>(w.step_group, 64);
    // Each half of an accumulator takes run / 2 products of at most center * 127.
    if (is_narrow) run = std::min<int64_t>(run, 512 / center);
  }
  int64_t run_bytes() const { return sizeof(InputRun) + run; }
};

ALWAYS_INLINE void quantize_run(char* out, const Vec* values, int64_t count,
                                const Arithmetic& how) {
  // Compare magnitudes as integers: the order is kept, and a NaN propagates to the scale.
  IntVec sizes{}, totals{};
  auto larger = [](IntVec a, IntVec b) { return a > b ? a : b; };
  for (int64_t i = 0; i < count; i++) sizes = larger(sizes, (IntVec)abs(values[i]));
  // AVX2 saturates a pair of products with full bytes, unless the pair's sum fits a byte too.
  if (kMultipliesPairs && !how.is_narrow)
    for (int64_t i = 0; i < count; i++)
      sizes = larger(sizes, (IntVec)abs(values[i] + swap_lanes(values[i], 1)));
  const float largest = std::bit_cast<float>(reduce(sizes, larger));
  const float inverse = 127 / std::max(largest, 1e-30f);
  for (int64_t i = 0; i < count; i++) {
    const IntVec bytes = nearest_byte(values[i] * inverse);
    store_bytes(out + sizeof(InputRun) + i * kLanes, bytes);
    totals += bytes;
  }
  // Without its two lowest bits, the scale's product with kMagic is exact.
  const float scale = std::bit_cast<float>(std::bit_cast<uint32_t>(largest * (1.f / 127)) & ~3u);
  UNROLL for (int distance = 1; distance < kLanes; distance *= 2) if (distance != 2) totals +=
      swap_lanes(totals, distance);
  const int32_t low = totals[0], high = totals[2];  // of each quad's first pair, and of its second
  const int32_t start = how.is_narrow
                            ? uint16_t(-how.center * low) | uint32_t(-how.center * high) << 16
                            : std::bit_cast<int32_t>(kMagic) - how.center * (low + high);
  write(out, InputRun{start, scale, -kMagic * scale, (low + high) * scale});
}

template <class T>
void quantize_input(char* out, const T* x, const QuantizedMatrix& w, const Arithmetic how) {
  Vec values[kMaxStep / kLanes];
  T gathered[kMaxStep];
  const int32_t* order = w.order();
  for (int64_t k = 0; k < w.K; k += w.step) {
    const int64_t count = std::min(w.step, w.K - k);
    for (int64_t i = 0; order && i < count; i++) gathered[i] = x[order[k + i]];
    const T* row = order ? gathered : x + k;
    if (w.is_rotated)
      load_hadamard(values, row, count, w.step);
    else
      for (int64_t i = 0; i < w.step; i += kLanes)
        values[i / kLanes] = i < count ? load(row + i, count - i) : Vec{};
    auto quantize = [&](int64_t run) __attribute__((always_inline)) {
      for (int64_t i = 0; i < w.step; i += run, out += sizeof(InputRun) + run)
        quantize_run(out, values + i / kLanes, run / kLanes, how);
    };
    how.run == 16 ? quantize(16) : how.run == 32 ? quantize(32) : quantize(how.run);
  }
}
