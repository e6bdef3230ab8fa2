// Matmul with a checkpoint's quantized weights. Reference: linear in reference.py.
//
// A step of a panel (see matmul.h) is one group of its kTileCols rows: a header for each, then
//   integers  [words][kTileCols] of 32 bits. A word has the even k in its low half, and the odd
//             ones in its high half, so a shift and a mask give a pair of neighbours.
//   fp8       [group / 2][kTileCols] pairs of bytes.
// cpu_memory.py writes this layout from the rows of quantized.py. The groups are accumulated in
// float32 in the order of K, so this matmul is batch-invariant.
#pragma once

#include "matmul.h"

enum class Code { kInt4, kInt8, kFp8 };

struct QuantizedMatrix {
  static constexpr int64_t kWordBytes = 4 * kTileCols, kMaxGroup = 128;
  const char* data;
  int64_t N, K;
  Code code;
  int64_t group;
  const int32_t* order;  // null, or the act-order: the input index that each column multiplies

  int64_t words() const { return group / (code == Code::kInt4 ? 8 : 4); }
  int64_t step_bytes() const { return (1 + words()) * kWordBytes; }
  int64_t steps() const { return ceil_div(K, group); }
  int64_t panels() const { return ceil_div(N, kTileCols); }
};

// For integer weights, an input row is quantized to int16: per group, this header, then the values.
// With int8, one outlier would leave its group few levels, and a checkpoint's weights rule out the
// Hadamard transform of integer_matrix.h. With int16, the error is below that of a bf16 result.
struct ShortGroup {
  float scale;
  int32_t total;
};

ALWAYS_INLINE void quantize_to_int16(char* out, const float* x, int64_t group) {
  // Compare magnitudes as integers: the order is kept, and a NaN propagates to the scale.
  IntVec sizes{}, total{};
  auto larger = [](IntVec a, IntVec b) { return a > b ? a : b; };
  for (int64_t k = 0; k < group; k += kLanes) sizes = larger(sizes, (IntVec)abs(load(x + k)));
  const float largest = std::bit_cast<float>(reduce(sizes, larger));
  const float inverse = 32767 / std::max(largest, 1e-30f);
  for (int64_t k = 0; k < group; k += kLanes) {
    const IntVec shorts = (IntVec)((Bits)(load(x + k) * inverse + 0x1.8p23f) << 16) >> 16;
    write(out + sizeof(ShortGroup) + 2 * k, __builtin_convertvector(shorts, HalfBits));
    total += shorts;
  }
  write(out, ShortGroup{largest * (1.f / 32767), sum_lanes(total)});
}

// sums [Rows][kTileCols] += x * `steps` steps of a panel. Prefetches once per row of words.
template <int CodeBits, int Rows, int Prefetches>
__attribute__((noinline)) void multiply_codes(float* sums, const char* x, int64_t x_stride,
                                              const char* b, int64_t steps, int64_t group,
                                              Prefetcher prefetcher) {
  constexpr int kPairs = 16 / CodeBits;
  for (; steps; steps--) {
    const char *header = b, *input = x;
    b += QuantizedMatrix::kWordBytes, x += sizeof(ShortGroup);
    prefetcher.advance<Prefetches>();
    IntVec dots[Rows][kTileVecs] = {};
    const char* end = x + 2 * group;
    do {
      prefetcher.advance<Prefetches>();
      UNROLL for (int pair = 0; pair < kPairs; pair++, x += 4) {
        Bits codes[kTileVecs];
        UNROLL for (int v = 0; v < kTileVecs; v++) {
          const Words words = read<Words>(b + v * sizeof(Bits));
          codes[v] = CodeBits == 4 ? (Bits)(words >> 4 * pair & 15)
                                   : (Bits)((Shorts)(words << (pair ? 0 : 8)) >> 8);
        }
        UNROLL for (int r = 0; r < Rows; r++) {
          const Bits inputs = Bits{} + read<uint32_t>(x + r * x_stride);
          UNROLL for (int v = 0; v < kTileVecs; v++) dots[r][v] =
              dot_shorts(dots[r][v], codes[v], inputs);
        }
        // Keeps GCC from computing the products of all pairs first, which would spill registers.
        if (Rows > 1) asm volatile("" ::: "memory");
      }
      b += QuantizedMatrix::kWordBytes;
    } while (x < end);

    asm volatile("" : "+r"(sums), "+r"(input) : : "memory");  // barrier, as in multiply_integers
    UNROLL for (int v = 0; v < kTileVecs; v++) {
      const Bits both = read<Bits>(header + v * sizeof(Bits));
      const Vec scale = (Vec)(both & ~0xffu);
      const IntVec zero = (IntVec)(both << 24) >> 24;
      UNROLL for (int r = 0; r < Rows; r++) {
        const ShortGroup row = read<ShortGroup>(input + r * x_stride);
        float* sum = sums + r * kTileCols + v * kLanes;
        const Vec dot = __builtin_convertvector(dots[r][v] - zero * row.total, Vec);
        store(sum, mul_add(dot, scale * row.scale, load(sum)));
      }
    }
  }
}

// As multiply_codes, for fp8 weights and float input. A group's even and odd k have separate
// accumulators, so that a tile of few rows can run both at once and hide the latency of the adds.
template <int Rows, int Prefetches>
__attribute__((noinline)) void multiply_fp8(float* sums, const float* x, int64_t x_stride,
                                            const char* b, int64_t steps, int64_t group,
                                            Prefetcher prefetcher) {
  constexpr int kAtOnce = 2 * Rows < kTileRows ? 2 : 1;
  for (; steps; steps--, x += group, b += (4 + group) * kTileCols) {
    prefetcher.advance<Prefetches>();
    UNROLL for (int first = 0; first < 2; first += kAtOnce) {
      Tile<Rows, kTileVecs> tiles[kAtOnce] = {};
      for (int64_t k = 0; k < group; k += 2) {
        if (!first && k % 4 == 0) prefetcher.advance<Prefetches>();
        UNROLL for (int i = 0; i < kAtOnce; i++) {
          fp16 halves[kTileCols];  // 1/256 of the values, as the exponents' biases differ
          UNROLL for (int c = 0; c < kTileCols; c += 2 * kLanes) {
            const Words pairs = read<Words>(b + (4 + k) * kTileCols + 2 * c);
            write(halves + c, (Words)((Shorts)(pairs << (first + i ? 0 : 8)) >> 1) & 0xbf80);
          }
          tiles[i].multiply(x + k + first + i, x_stride,
                            [&](int v) { return halves + v * kLanes; });
        }
      }
      asm volatile("" : "+r"(sums) : : "memory");
      UNROLL for (int i = 0; i < kAtOnce; i++) tiles[i].for_each([&](Vec& dot, int r, int c) {
        float* sum = sums + r * kTileCols + c;
        store(sum, mul_add(dot, load((const float*)b + c) * 256.f, load(sum)));
      });
    }
  }
}

template <class T, class Out>
void linear(ThreadPool& pool, Result<T, Out> result, const T* input, int64_t input_stride,
            QuantizedMatrix w, InputRows M) {
  const bool is_fp8 = w.code == Code::kFp8;
  const int64_t input_step = is_fp8 ? 4 * w.group : sizeof(ShortGroup) + 2 * w.group;
  // The stride is not a power of two, which would cause cache set conflicts.
  const int64_t x_stride = round_up(w.steps() * input_step, 128) + 64;
  char* x = pool.shared.get<char>(M * x_stride);
  pool.for_each_row(M, w.K, [&](int64_t m) {
    const T* row = input + m * input_stride;
    char* out = x + m * x_stride;
    for (int64_t k = 0; k < w.K; k += w.group, out += input_step) {
      const int64_t count = std::min(w.group, w.K - k);
      T gathered[w.kMaxGroup];
      if (w.order)
        for (int64_t i = 0; i < count; i++) gathered[i] = row[w.order[k + i]];
      float spare[w.kMaxGroup], *values = is_fp8 ? (float*)out : spare;
      convert(values, w.order ? gathered : row + k, count);
      std::fill(values + count, values + w.group, 0.f);
      if (!is_fp8) quantize_to_int16(out, values, w.group);
    }
  });

  auto body = [&](const KSlice& s, char*) {
    if (s.is_first) std::memset(s.sums, 0, s.rows * kTileCols * sizeof(float));
    const char* rows = x + s.first_row * x_stride + s.first_step * input_step;
    const int64_t advances = s.steps * (1 + w.words());
    auto floats = [&]<int Rows, int Prefetches>(int64_t r, Prefetcher next) {
      multiply_fp8<Rows, Prefetches>(s.sums + r * kTileCols, (const float*)(rows + r * x_stride),
                                     x_stride / 4, s.weights, s.steps, w.group, next);
    };
    auto integers = [&]<int Rows, int Prefetches>(int64_t r, Prefetcher next) {
      (w.code == Code::kInt4
           ? multiply_codes<4, Rows, Prefetches>
           : multiply_codes<8, Rows, Prefetches>)(s.sums + r * kTileCols, rows + r * x_stride,
                                                  x_stride, s.weights, s.steps, w.group, next);
    };
    // Integer tiles have one row fewer, as their mask and products also need registers.
    is_fp8 ? s.for_each_pass<kTileRows>(advances, floats)
           : s.for_each_pass<std::max(kTileRows - 1, 2)>(advances, integers);
    if (s.is_last) result.write(s, 0, s.rows);
  };
  for_each_k_slice(pool, M, w.data, w.panels(), w.steps(), w.step_bytes(), 0, body);
}
