// Matmul with an IntegerMatrix. Reference: linear in reference.py, on the dequantized weights.
//
// Each input row is Hadamard-transformed and quantized to int8, in the same groups as the weights.
// A group's dot product is exact in integers, and the groups are accumulated in float32 in the
// order of K, so this matmul is batch-invariant.
#pragma once

#include "integer_matrix.h"

// AVX2 multiplies 4-bit codes directly, in two instructions where bytes take four. Other
// instruction sets expand the codes to bytes first. Both ways give identical sums.
constexpr bool kMultipliesCodes = kLanes == 8;

// Tiles have fewer rows than for floats where byte dot products or code expansion need registers.
template <int WeightBits>
constexpr int kIntegerTileRows = kLanes == 8       ? (WeightBits == 8 ? 4 : kTileRows)
                                 : WeightBits == 8 ? kTileRows
                                                   : (kLanes == 16 ? 4 : 2);

// A quantized input row stores, per group, this header and then the int8 values. If 4-bit codes are
// multiplied directly, an int32 sum for each run of kRun values follows.
struct InputGroup {
  float scale;
  int32_t start;  // the accumulator's initial value, which cancels kByteOffset
};

constexpr int64_t bytes_of_totals(int64_t bits, int64_t group) {
  return kMultipliesCodes && bits == 4 ? group / kRun * sizeof(int32_t) : 0;
}

template <class T>
void quantize_input(char* out, const T* x, int64_t K, int64_t bits, int64_t group) {
  Vec values[kMaxGroup / kLanes];
  for (int64_t k = 0; k < K; k += group) {
    load_hadamard(values, x + k, K - k, group);
    // Compare magnitudes as integers: the order is kept, and a NaN propagates to the scale.
    IntVec sizes{}, total{};
    auto larger = [](IntVec a, IntVec b) { return a > b ? a : b; };
    for (int64_t i = 0; i < group / kLanes; i++) sizes = larger(sizes, (IntVec)abs(values[i]));
    const float largest = std::bit_cast<float>(reduce(sizes, larger));
    const float inverse = 127 / std::max(largest, 1e-30f);
    for (int64_t i = 0; i < group / kLanes; i++) {
      const IntVec bytes = nearest_byte(values[i] * inverse);
      store_bytes(out + sizeof(InputGroup) + i * kLanes, bytes);
      total += bytes;
    }
    write(out, InputGroup{largest * (1.f / 127), -kByteOffset * sum_lanes(total)});
    const char* run = out + sizeof(InputGroup);
    out += sizeof(InputGroup) + group;
    for (char* end = out + bytes_of_totals(bits, group); out < end; out += 4, run += kRun)
      write(out, sum_lanes(dot_quads(IntVec{}, Bits{} + 0x01010101, read<Bits>(run))));
  }
}

// Expands the 4-bit codes of one run (kRun weights per row) of a panel to bytes.
class Expander {
 public:
  ALWAYS_INLINE explicit Expander(const char* run) {
    UNROLL for (int v = 0; v < kTileVecs; v++) {
      const Bits levels = load_halves(run + 2 * v * kLanes);
      spacing_[v] = (Words)((levels & 0xff) * 0x10001);
      lowest_[v] = (Bytes)((levels >> 8) * 0x1010101);
    }
  }

  // Expands the low (half 0) or high (half 1) nibbles of the v-th vector in a row of words.
  ALWAYS_INLINE Bits operator()(const char* words, int v, int half) const {
    const Bits codes = read<Bits>(words + v * sizeof(Bits)) >> 4 * half & 0x0f0f0f0f;
    return (Bits)((Bytes)((Words)codes * spacing_[v]) + lowest_[v]);
  }

 private:
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Bits))));
  Words spacing_[kTileVecs];
  Bytes lowest_[kTileVecs];
};

// Expands 4-bit steps to the 8-bit layout once, so that many input rows share that work.
inline void expand_steps(char* out, const char* in, int64_t steps, int64_t group) {
  using W = IntegerMatrix;
  for (; steps; steps--) {
    std::memcpy(out, in, W::kHeaderBytes);
    out += W::kHeaderBytes, in += W::kHeaderBytes;
    for (int64_t k = 0; k < group; k += kRun) {
      const Expander expand(in);
      in += W::kHeaderBytes;
      for (int word = 0; word < 4; word++, in += W::kWordBytes, out += 2 * W::kWordBytes)
        UNROLL for (int i = 0; i < 2 * kTileVecs; i++)
            write(out + i * sizeof(Bits), expand(in, i % kTileVecs, i / kTileVecs));
    }
  }
}

// Views Count panels, `apart` bytes from each other, as one wide panel.
template <int Count>
struct Panels {
  static constexpr int kVecs = Count * kTileVecs;
  int64_t apart = 0;

  // The v-th vector of a row that starts at `row` in the first panel.
  ALWAYS_INLINE const char* vector(const char* row, int v, int bytes_per_lane) const {
    return row + v / kTileVecs * apart + v % kTileVecs * kLanes * bytes_per_lane;
  }
  template <int Prefetches>
  ALWAYS_INLINE void advance(Prefetcher& prefetcher) const {
    UNROLL for (int p = 1; p < Count; p++) prefetch(prefetcher.next + p * apart);
    prefetcher.advance<Prefetches>();
  }
};

// dots += x . (one run of 4-bit weights), as spacing * (x . codes) + lowest * sum(x). Each 16-bit
// half of a SIMD lane accumulates at most 16 * 15 * 127, so it cannot overflow.
template <int Prefetches, int Rows, int Vecs, class P>
ALWAYS_INLINE void add_run_of_codes(IntVec (&dots)[Rows][Vecs], const char* x, const char* total,
                                    int64_t x_stride, const char* run, P panels,
                                    Prefetcher& prefetcher) {
  using W = IntegerMatrix;
  Shorts pairs[Rows][Vecs] = {};
  UNROLL for (int quad = 0; quad < kRun / 4; quad++) {
    if (quad % 2 == 0) panels.template advance<Prefetches>(prefetcher);
    const char* words = run + W::kHeaderBytes + quad / 2 * W::kWordBytes;
    Bits codes[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) codes[v] =
        read<Bits>(panels.vector(words, v, 4)) >> quad % 2 * 4 & 0x0f0f0f0f;
    UNROLL for (int r = 0; r < Rows; r++) {
      const Bits input = Bits{} + read<uint32_t>(x + r * x_stride + 4 * quad);
      UNROLL for (int v = 0; v < Vecs; v++) pairs[r][v] =
          dot_byte_pairs(pairs[r][v], codes[v], input);
    }
    asm volatile("" ::: "memory");  // force a reload of the words, to save registers
  }
  UNROLL for (int v = 0; v < Vecs; v++) {
    const Bits levels = load_halves(panels.vector(run, v, 2));
    const Bits spacing = (levels | levels << 16) & 0xff00ff, lowest = (Bits)((Shorts)levels >> 8);
    UNROLL for (int r = 0; r < Rows; r++) {
      const Bits totals = Bits{} + read<uint32_t>(total + r * x_stride);
      dots[r][v] = dot_shorts(dot_shorts(dots[r][v], (Bits)pairs[r][v], spacing), lowest, totals);
    }
  }
}

// sums [Rows][kTileCols] += x * `steps` steps of a panel. Prefetches once per row of words and once
// per header. A single row may take several panels, whose sums are then stored consecutively.
template <int WeightBits, int Rows, int Prefetches, class P = Panels<1>>
__attribute__((noinline)) void multiply_integers(float* sums, const char* x, int64_t x_stride,
                                                 const char* b, int64_t steps, int64_t group,
                                                 Prefetcher prefetcher, P panels = {}) {
  using W = IntegerMatrix;
  constexpr int kVecs = P::kVecs;
  auto advance = [&]() __attribute__((always_inline)) {
    panels.template advance<Prefetches>(prefetcher);
  };
  for (; steps; steps--) {
    const char *header = b, *input = x;
    b += W::kHeaderBytes, x += sizeof(InputGroup);
    advance();
    IntVec dots[Rows][kVecs];
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < kVecs; v++) dots[r][v] =
        IntVec{} + read<InputGroup>(input + r * x_stride).start;
    auto add_products = [&](auto bytes_of) __attribute__((always_inline)) {
      Bits weights[kVecs];
      UNROLL for (int v = 0; v < kVecs; v++) weights[v] = bytes_of(v);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Bits quad = Bits{} + read<uint32_t>(x + r * x_stride);
        UNROLL for (int v = 0; v < kVecs; v++) dots[r][v] = dot_quads(dots[r][v], weights[v], quad);
      }
      x += 4;
    };
    const char *end = x + group, *run_total = end;
    do {
      advance();
      if constexpr (WeightBits == 8) {
        add_products([&](int v) { return read<Bits>(panels.vector(b, v, 4)); });
        b += W::kWordBytes;
      } else if constexpr (kMultipliesCodes) {
        add_run_of_codes<Prefetches>(dots, x, run_total, x_stride, b, panels, prefetcher);
        b += W::run_bytes(4), x += kRun, run_total += sizeof(int32_t);
      } else {
        const Expander expand(b);
        b += W::kHeaderBytes;
        for (int word = 0; word < 4; word++, b += W::kWordBytes) {
          advance();
          add_products([&](int v) { return expand(b, v, 0); });
          add_products([&](int v) { return expand(b, v, 1); });
        }
      }
    } while (x < end);
    x = run_total;  // the end of the group

    // Optimization barrier: GCC would keep second copies of the sums and of each row's address.
    asm volatile("" : "+r"(sums), "+r"(input) : : "memory");
    Vec scales[kVecs];
    UNROLL for (int v = 0; v < kVecs; v++) scales[v] =
        load((const fp16*)panels.vector(header, v, 2));
    UNROLL for (int r = 0; r < Rows; r++) {
      const Vec input_scale = splat(read<InputGroup>(input + r * x_stride).scale);
      UNROLL for (int v = 0; v < kVecs; v++) {
        float* sum = sums + r * kTileCols + v * kLanes;
        const Vec dot = __builtin_convertvector(dots[r][v], Vec);
        store(sum, mul_add(dot, scales[v] * input_scale, load(sum)));
      }
    }
  }
}

// How often multiply_integers prefetches in one step.
constexpr int64_t advances_per_step(int64_t bits, int64_t group) {
  return 1 + group / kRun * (bits == 8 ? 8 : 5);
}

// GEMV path, for one input row per matrix, as in linear.h. Each task takes one panel from each half
// of the matrix, so a thread reads two long memory streams.
template <int WeightBits, class T, class Out>
void gemv(ThreadPool& pool, const Result<T, Out>& result, const char* x, int64_t x_stride,
          IntegerMatrix w, InputRows M) {
  constexpr int64_t kLead = 1024;
  const int64_t half = ceil_div(w.panels(), 2), step_bytes = w.step_bytes(WeightBits);
  const int64_t length = w.steps() * step_bytes;
  const int64_t stride = ceil_div(step_bytes, advances_per_step(WeightBits, w.group));
  pool.for_each(M * half, [&](int64_t task, Scratch&) {
    const int64_t row = task / half, first = task % half;
    const int64_t window = M.blocks.empty() ? 0 : M.blocks[row].first_panel;
    const bool has_second = first + half < w.panels();
    const char* b = w.data + (window + first) * length;
    float sums[2 * kTileCols] = {};
    multiply_integers<WeightBits, 1, 1>(sums, x + row * x_stride, 0, b, w.steps(), w.group,
                                        {uintptr_t(b) + kLead, stride},
                                        Panels<2>{has_second ? half * length : 0});
    for (int p = 0; p <= has_second; p++)
      result.write({.first_row = row,
                    .column = (first + p * half) * kTileCols,
                    .sums = sums + p * kTileCols},
                   0, 1);
  });
}

template <class T, class Out>
void linear(ThreadPool& pool, Result<T, Out> result, const T* input, int64_t input_stride,
            IntegerMatrix w, InputRows M) {
  const int64_t input_step = sizeof(InputGroup) + w.group + bytes_of_totals(w.bits, w.group);
  const int64_t x_stride = round_up(w.steps() * input_step, 64);
  char* x = pool.shared.get<char>(M * x_stride);
  pool.for_each_row(M, 2 * w.K, [&](int64_t m) {
    quantize_input(x + m * x_stride, input + m * input_stride, w.K, w.bits, w.group);
  });

  if constexpr (kLanes == 8)
    if (M.most == 1)
      return w.bits == 8 ? gemv<8>(pool, result, x, x_stride, w, M)
                         : gemv<4>(pool, result, x, x_stride, w, M);

  auto multiply = [&]<int WeightBits>(const KSlice& s, const char* weights) {
    const int64_t advances = s.steps * advances_per_step(WeightBits, w.group);
    auto pass = [&]<int Rows, int Prefetches>(int64_t r, Prefetcher next) {
      const char* rows = x + (s.first_row + r) * x_stride + s.first_step * input_step;
      multiply_integers<WeightBits, Rows, Prefetches>(s.sums + r * kTileCols, rows, x_stride,
                                                      weights, s.steps, w.group, next);
      if (s.is_last) result.write(s, r, Rows);
    };
    s.for_each_pass<kIntegerTileRows<WeightBits>>(advances, pass);
  };
  auto expands_for = [&](int64_t rows) {
    return w.bits == 4 && !kMultipliesCodes && rows > 2 * kIntegerTileRows<4>;
  };
  auto body = [&](const KSlice& s, char* expanded) {
    const bool expands = expands_for(s.rows);
    if (s.is_first) std::memset(s.sums, 0, s.rows * kTileCols * sizeof(float));
    if (w.bits == 4 && !expands) return multiply.template operator()<4>(s, s.weights);
    if (expands) expand_steps(expanded, s.weights, s.steps, w.group);
    multiply.template operator()<8>(s, expands ? expanded : s.weights);
  };
  for_each_k_slice(pool, M, w.data, w.panels(), w.steps(), w.step_bytes(w.bits),
                   expands_for(M.most) ? w.step_bytes(8) : 0, body);
}
