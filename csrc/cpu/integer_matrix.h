// Weights quantized at load time to 8 or 4 bits: layout, quantization and dequantization.
//
// Each row is cut along K into groups, and a weight is its group's scale times a signed byte. A
// step of a panel (see matmul.h) is one group of its kTileCols rows: the scales in fp16, then
//   8 bits  [group / 4][kTileCols] words, each with four bytes in the order of K
//   4 bits  for each run of 32 weights, [kTileCols] pairs of bytes (spacing, lowest), then
//           [4][kTileCols] words, with four codes in the low nibbles and the next four in the high.
//           A code stands for the byte code * spacing + lowest.
// Bytes are stored plus kByteOffset. Rows are Hadamard-transformed before they are quantized.
#pragma once

#include "matmul.h"

constexpr int64_t kHadamardSize = 64, kRun = 32, kMaxGroup = 256;
constexpr int kByteOffset = kHasByteDot ? 128 : 0;

// The Hadamard transform of kHadamardSize values; it is its own inverse. Applied to both weights
// and input, it preserves their dot product and spreads an outlier over its neighbors. Without it,
// outliers set the scales, and the error in logprobs is over twice as large at 8 bits.
ALWAYS_INLINE void hadamard(Vec* values) {
  constexpr int kVecs = kHadamardSize / kLanes;
  UNROLL for (int i = 0; i < kVecs; i++) {
    values[i] *= 0.125f;
    UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
      const Vec signs = (lane_indices() & distance) != 0 ? splat(-1) : splat(1);
      values[i] = mul_add(values[i], signs, swap_lanes(values[i], distance));
    }
  }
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

struct IntegerMatrix {
  static constexpr int64_t kHeaderBytes = 2 * kTileCols, kWordBytes = 4 * kTileCols;
  char* data;
  int64_t N, K, bits;
  int64_t group = largest_group(round_up(K, kHadamardSize));

  // Prefers long groups, which are faster because each group ends with float arithmetic.
  static int64_t largest_group(int64_t length) {
    int64_t group = kMaxGroup;
    while (length % group) group -= kHadamardSize;
    return group;
  }
  static int64_t run_bytes(int64_t bits) {
    return bits == 8 ? 8 * kWordBytes : kHeaderBytes + 4 * kWordBytes;
  }
  int64_t step_bytes(int64_t bits) const { return kHeaderBytes + group / kRun * run_bytes(bits); }
  int64_t steps() const { return ceil_div(K, group); }
  int64_t panels() const { return ceil_div(N, kTileCols); }
  int64_t bytes() const { return panels() * steps() * step_bytes(bits); }

  // One group of one row.
  struct Group {
    char* step;
    int64_t column, bits;

    char* run(int64_t index) const { return step + kHeaderBytes + index * run_bytes(bits); }
    char* scale() const { return step + 2 * column; }
    char* levels(int64_t index) const { return run(index) + 2 * column; }
    char* word(int64_t index, int64_t word) const {
      return run(index) + (bits == 4 ? kHeaderBytes : 0) + word * kWordBytes + 4 * column;
    }
  };
  Group at(int64_t n, int64_t step) const {
    return {data + (n / kTileCols * steps() + step) * step_bytes(bits), n % kTileCols, bits};
  }
};

// A run's quantization levels (code * spacing + lowest), with one matrix row in each SIMD lane.
struct Levels {
  Vec spacing, lowest;
  float last_code;

  Vec code(Vec value, Vec inverse_spacing) const {
    const Vec exact = (value - lowest) * inverse_spacing;
    return round_to_integer(min(max(splat(0), exact), splat(last_code)));
  }
};

// Fits 16 levels to a run of values in [-127, 127]. Spanning min to max exactly is seldom best, so
// this tries nearby spacings, and shifts the levels of each by their mean error.
inline Levels fit_levels(const Vec* values) {
  Vec low = values[0], high = values[0], least_error = splat(kInfinity);
  for (int k = 1; k < kRun; k++) low = min(low, values[k]), high = max(high, values[k]);
  Levels best{splat(1), Vec{}, 15};
  for (float change : {-1.f, 0.f, 1.f}) {
    const Vec spacing = round_to_integer((high - low) * (0.98f / 15) + change);
    Levels levels{min(max(splat(1), spacing), splat(17)), Vec{}, 15};
    const Vec inverse = 1 / levels.spacing;
    for (float start : {7.25f, 7.75f}) {
      Vec lowest = (high + low) / 2 - start * levels.spacing;
      for (int turn = 0; turn < 2; turn++) {
        levels.lowest = min(max(splat(-128), round_to_integer(lowest)), 127 - 15 * levels.spacing);
        Vec error{}, total{};
        for (int k = 0; k < kRun; k++) {
          Vec miss =
              mul_add(levels.code(values[k], inverse), levels.spacing, levels.lowest - values[k]);
          error = mul_add(miss, miss, error), total += miss;
        }
        const IntVec better = error < least_error;
        best.spacing = better ? levels.spacing : best.spacing;
        best.lowest = better ? levels.lowest : best.lowest;
        least_error = better ? error : least_error;
        lowest = levels.lowest - total / kRun;
      }
    }
  }
  return best;
}

// Quantizes one group of up to kLanes rows. Each row is in one SIMD lane of `values`.
inline void write_group(const IntegerMatrix& w, const IntegerMatrix::Group* groups, int64_t lanes,
                        Vec* values) {
  auto integers = [](Vec x) { return (Bits) __builtin_convertvector(x, IntVec); };
  Vec largest{}, broken{};  // `broken` is NaN for a non-finite weight, and poisons the scale
  for (int64_t k = 0; k < w.group; k++)
    largest = max(largest, abs(values[k])), broken += values[k] * 0.f;
  fp16 scales[kLanes];
  store(scales, largest / 127 + 0x1p-24f + broken);  // the offset rounds tiny fp16 scales up
  const Vec inverse_scale = 1 / load(scales);
  for (int64_t k = 0; k < w.group; k++) values[k] *= inverse_scale;
  for (int lane = 0; lane < lanes; lane++) write(groups[lane].scale(), scales[lane]);

  for (int64_t run = 0; run < w.group / kRun; run++) {
    const Levels levels = w.bits == 4 ? fit_levels(values) : Levels{splat(1), splat(-127), 254};
    const Vec inverse = 1 / levels.spacing;
    const Bits lowest = integers(levels.lowest) + kByteOffset;
    for (int lane = 0; w.bits == 4 && lane < lanes; lane++)
      write(groups[lane].levels(run), uint16_t(int(levels.spacing[lane]) | lowest[lane] << 8));
    for (int word = 0; word < w.bits; word++) {
      Bits packed{};
      for (int i = 0; i < 32 / w.bits; i++) {
        const Bits code = integers(levels.code(*values++, inverse));
        packed |= (w.bits == 4 ? code : (code + lowest) & 0xff) << (i % 4 * 8 + i / 4 * 4);
      }
      for (int lane = 0; lane < lanes; lane++) write(groups[lane].word(run, word), packed[lane]);
    }
  }
}

template <class T>
void write_rows(ThreadPool& pool, IntegerMatrix w, int64_t first, const T* rows, int64_t count) {
  pool.for_each(ceil_div(count, kLanes), [&](int64_t task, Scratch&) {
    const int64_t row = task * kLanes, lanes = std::min<int64_t>(kLanes, count - row);
    Vec values[kMaxGroup] = {}, transformed[kMaxGroup / kLanes];
    IntegerMatrix::Group groups[kLanes];
    for (int64_t step = 0, k = 0; k < w.K; step++, k += w.group) {
      for (int lane = 0; lane < lanes; lane++) {
        load_hadamard(transformed, rows + (row + lane) * w.K + k, w.K - k, w.group);
        for (int64_t i = 0; i < w.group; i++)
          write((float*)(values + i) + lane, read<float>((float*)transformed + i));
        groups[lane] = w.at(first + row + lane, step);
      }
      write_group(w, groups, lanes, values);
    }
  });
}

template <class T>
void embedding(ThreadPool& pool, T* out, const int32_t* token_ids, IntegerMatrix w, int64_t M) {
  pool.for_each_row(M, w.K * 8, [&](int64_t m) {
    float values[kMaxGroup];
    Vec row[kMaxGroup / kLanes];
    for (int64_t step = 0, k = 0; k < w.K; step++, k += w.group) {
      const IntegerMatrix::Group group = w.at(token_ids[m], step);
      const float scale = load((const fp16*)group.scale(), 1)[0];
      for (int64_t i = 0; i < w.group; i++) {
        const int64_t run = i / kRun, word = i % kRun * w.bits / 32;
        uint8_t byte = group.word(run, word)[i % 4];
        if (w.bits == 4)
          byte = (byte >> (i & 4) & 15) * group.levels(run)[0] + group.levels(run)[1];
        values[i] = scale * int8_t(byte - kByteOffset);
      }
      load_hadamard(row, values, w.group, w.group);
      convert(out + m * w.K + k, (const float*)row, std::min(w.group, w.K - k));
    }
  });
}
