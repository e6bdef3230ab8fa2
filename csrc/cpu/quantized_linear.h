// Matmul with a QuantizedMatrix. Reference: linear in reference.py, on the dequantized weights.
//
// Each run of the input (see quantized_input.h) gives an exact integer dot product, and the runs
// are accumulated in float32 in the order of K, so this matmul is batch-invariant. A few rows
// multiply the packed codes directly. Many rows share the work of expanding them to bytes.
#pragma once

#include "quantized_input.h"

// A microkernel gets its weights from a reader: Reader(step, unit).bytes(v, quad), where `unit`
// counts within the step.
template <Code C>
struct CodeReader {
  static constexpr int kWords = bits_of(C);
  ALWAYS_INLINE CodeReader(const char*, const char*) {}
  ALWAYS_INLINE Bits bytes(const char* words, int v, int quad) const {
    return bytes_of_quad<C>(words + v * sizeof(Bits), quad);
  }
};

// For Arithmetic::expands_levels: a byte is code * spacing + lowest.
class LevelReader {
 public:
  static constexpr int kWords = 4;
  ALWAYS_INLINE LevelReader(const char* spacings, const char* lowests) {
    UNROLL for (int v = 0; v < kTileVecs; v++) {
      const IntVec lowest = load_signed_bytes(lowests + v * kLanes) + center_of(Code::kInt8);
      spacing_[v] = (Words)(load_signed_bytes(spacings + v * kLanes) * 0x10001);
      lowest_[v] = (Bytes)((Bits)(lowest & 0xff) * 0x1010101);
    }
  }
  ALWAYS_INLINE Bits bytes(const char* words, int v, int quad) const {
    const Bits codes = bytes_of_quad<Code::kInt4>(words + v * sizeof(Bits), quad);
    return (Bits)((Bytes)((Words)codes * spacing_[v]) + lowest_[v]);
  }

 private:
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Bits))));
  Words spacing_[kTileVecs];
  Bytes lowest_[kTileVecs];
};

using ByteReader = CodeReader<Code::kInt8>;

// Some consecutive runs of a panel, as a microkernel takes them.
struct Runs {
  const char* words;
  const float* scales;  // from decode_scales
  int64_t count, length;
  bool is_affine;
  const char *spacings, *lowests;  // for a LevelReader
};

// Ends a run: sums [Rows][kTileCols] += its dot products, scaled, and its offsets.
template <bool Narrow, int Rows, class Sum>
ALWAYS_INLINE void add_run(Sum sum, const IntVec (&dots)[Rows][kTileVecs], const char* x,
                           int64_t x_stride, const float* scales, bool is_affine) {
  auto add = [&]<bool Affine>() __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < Rows; r++) {
      const InputRun& input = *(const InputRun*)(x + r * x_stride);
      UNROLL for (int v = 0; v < kTileVecs; v++) {
        Vec dot;
        if constexpr (Narrow)
          dot = __builtin_convertvector(add_halves((Shorts)dots[r][v]), Vec) * input.scale;
        else
          dot = mul_add((Vec)dots[r][v], splat(input.scale), splat(input.bias));
        Vec total = mul_add(dot, load(scales + v * kLanes), sum(r, v));
        if (Affine)
          total = mul_add(splat(input.total), load(scales + kTileCols + v * kLanes), total);
        sum(r, v) = total;
      }
    }
  };
  is_affine ? add.template operator()<true>() : add.template operator()<false>();
}

// The microkernel: sums [Rows][kTileCols] += x * the runs. A run is half a unit, or whole units.
// It advances the prefetcher once for each word of a row.
template <class Reader, bool Narrow, bool Halves, int Rows, int Prefetches>
__attribute__((noinline)) void multiply_runs(float* sums, const char* x, int64_t x_stride,
                                             const Runs& given, Prefetcher& shared_prefetcher) {
  Runs runs = given;
  Prefetcher prefetcher = shared_prefetcher;
  constexpr bool kHoldsSums = Rows <= 2;  // in registers, or their latency would set the pace
  Vec held[Rows][kTileVecs];
  if constexpr (kHoldsSums) std::memcpy(held, sums, sizeof held);
  auto sum = [&](int r, int v) -> Vec& {
    return kHoldsSums ? held[r][v] : ((Vec*)sums)[r * kTileVecs + v];
  };
  IntVec dots[Rows][kTileVecs];
  auto begin_run = [&]() __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < kTileVecs; v++) dots[r][v] =
        IntVec{} + read<InputRun>(x + r * x_stride).start;
    x += sizeof(InputRun);
  };
  auto add_quads = [&](const Reader& reader, int first, int count) __attribute__((always_inline)) {
    UNROLL for (int quad = first; quad < first + count; quad++) {
      if (quad * Reader::kWords % 8 < Reader::kWords) prefetcher.advance<Prefetches>();
      Bits weights[kTileVecs];
      UNROLL for (int v = 0; v < kTileVecs; v++) weights[v] = reader.bytes(runs.words, v, quad);
      UNROLL for (int r = 0; r < Rows; r++) {
        const Bits input = Bits{} + read<uint32_t>(x + r * x_stride + 4 * (quad - first));
        UNROLL for (int v = 0; v < kTileVecs; v++) {
          IntVec& dot = dots[r][v];
          if constexpr (Narrow)
            dot = (IntVec)dot_byte_pairs((Shorts)dot, weights[v], input);
          else
            dot = dot_bounded_quads(dot, weights[v], input);
        }
      }
      if (Rows > 2) asm volatile("" ::: "memory");  // reload the words, rather than spill sums
    }
    x += 4 * count;
  };
  auto end_run = [&](int64_t length) __attribute__((always_inline)) {
    add_run<Narrow>(sum, dots, x - length - sizeof(InputRun), x_stride, runs.scales,
                    runs.is_affine);
    runs.scales += 2 * kTileCols, runs.count--;
  };
  auto next_unit = [&]() __attribute__((always_inline)) {
    runs.words += Reader::kWords * kWordBytes;
    runs.spacings += kTileCols, runs.lowests += kTileCols;
  };
  while (runs.count) {
    if constexpr (Halves) {
      const Reader reader(runs.spacings, runs.lowests);
      begin_run(), add_quads(reader, 0, 4), end_run(kUnit / 2);
      begin_run(), add_quads(reader, 4, 4), end_run(kUnit / 2);
      next_unit();
    } else {
      begin_run();
      const char* end = x + runs.length;
      do add_quads(Reader(runs.spacings, runs.lowests), 0, 8), next_unit();
      while (x < end);
      end_run(runs.length);
    }
  }
  if constexpr (kHoldsSums) std::memcpy(sums, held, sizeof held);
  shared_prefetcher.next = prefetcher.next;
}

// One matmul, apart from the types of its input and its output.
class QuantizedMatmul {
 public:
  const QuantizedMatrix w;
  const Arithmetic how{w};
  const int64_t runs_per_step = w.step / how.run, input_step = runs_per_step * how.run_bytes();
  // Not a power of two, which would cause cache set conflicts.
  const int64_t x_stride = round_up(w.steps() * input_step, 128) + 64;
  const char* x = nullptr;

  // The scratch memory that `multiply` needs for each step of a slice.
  int64_t spare_per_step(int64_t rows) const {
    return is_few(rows) ? 0 : scale_bytes() + (w.bits() < 8) * w.step * kTileCols;
  }

  // Adds the slice's products to its sums.
  void multiply(const KSlice& s, char* spare) const {
    if (s.is_first) std::memset(s.sums, 0, s.rows * kTileCols * sizeof(float));
    with_reader([&]<class Reader, bool Narrow, bool Halves>() {
      if (is_few(s.rows)) return multiply_packed<Reader, Narrow, Halves>(s);
      expand<Reader>(s, spare);
      multiply_expanded<Narrow, Halves>(s, spare);
    });
  }

 private:
  // Unpacking needs registers, which leaves fewer for rows.
  static constexpr int kPackedRows = kLanes == 8 ? kTileRows : kLanes == 16 ? 4 : 2;

  bool is_few(int64_t rows) const { return rows <= (kLanes == 8 ? 1 : 2) * kPackedRows; }
  int64_t scale_bytes() const { return runs_per_step * 2 * kTileCols * sizeof(float); }
  const char* input(const KSlice& s, int64_t row) const {
    return x + (s.first_row + row) * x_stride + s.first_step * input_step;
  }

  // Calls body<Reader, Narrow, Halves>(), for only those combinations that schemes have.
  template <class Body>
  void with_reader(Body body) const {
    if constexpr (!kMultipliesPairs)
      if (how.expands_levels) return body.template operator()<LevelReader, false, false>();
    with_code(w.code, [&]<Code C>() {
      constexpr bool kNarrow = kMultipliesPairs && center_of(C) < 128;
      if constexpr (C == Code::kInt4 || C == Code::kInt6 || C == Code::kFp4)
        if (how.run < kUnit) return body.template operator()<CodeReader<C>, kNarrow, true>();
      if constexpr (!kNarrow || C != Code::kInt6)
        body.template operator()<CodeReader<C>, kNarrow, false>();
    });
  }

  Runs runs_of(const char* step, float* scales) const {
    if (how.expands_levels)
      convert(scales, (const fp16*)step, kTileCols);
    else
      decode_scales(scales, w, step, how.run);
    const bool is_affine = w.is_affine() && !how.expands_levels;
    return {step + w.codes_at,  scales, runs_per_step, how.run, is_affine, step + w.scales_at,
            step + w.offsets_at};
  }

  template <class Reader, bool Narrow, bool Halves>
  void multiply_packed(const KSlice& s) const {
    alignas(64) float scales[kMaxStep / 16 * 2 * kTileCols];
    const int64_t advances = s.steps * w.step / kUnit * Reader::kWords;
    s.for_each_pass<kPackedRows>(advances, [&]<int Rows, int>(int64_t r, Prefetcher next) {
      for (int64_t i = 0; i < s.steps; i++)
        multiply_runs<Reader, Narrow, Halves, Rows, kLinesPerStep>(
            s.sums + r * kTileCols, input(s, r) + i * input_step, x_stride,
            runs_of(s.weights + i * w.step_bytes, scales), next);
    });
  }

  // Writes the float scales of all of the slice's steps, and then their bytes, if they are packed.
  template <class Reader>
  void expand(const KSlice& s, char* spare) const {
    char* out = spare + s.steps * scale_bytes();
    for (int64_t i = 0; i < s.steps; i++) {
      const Runs runs = runs_of(s.weights + i * w.step_bytes, (float*)(spare + i * scale_bytes()));
      for (int64_t unit = 0; Reader::kWords < 8 && unit < w.step / kUnit; unit++) {
        const Reader reader(runs.spacings + unit * kTileCols, runs.lowests + unit * kTileCols);
        const char* words = runs.words + unit * Reader::kWords * kWordBytes;
        UNROLL for (int quad = 0; quad < 8; quad++) UNROLL for (int v = 0; v < kTileVecs; v++)
            write(out, reader.bytes(words, v, quad)),
            out += sizeof(Bits);
      }
    }
  }

  template <bool Narrow, bool Halves>
  void multiply_expanded(const KSlice& s, const char* spare) const {
    // Bytes that were packed now follow each other. Others are still apart by their steps' headers.
    const bool was_packed = w.bits() < 8;
    const int64_t calls = was_packed ? 1 : s.steps;
    const char* bytes = was_packed ? spare + s.steps * scale_bytes() : s.weights + w.codes_at;
    const bool is_affine = w.is_affine() && !how.expands_levels;
    s.for_each_pass<kTileRows>(
        s.steps * w.step / 4, [&]<int Rows, int Prefetches>(int64_t r, Prefetcher next) {
          for (int64_t i = 0; i < calls; i++) {
            const Runs runs{bytes + i * w.step_bytes, (const float*)(spare + i * scale_bytes()),
                            s.steps / calls * runs_per_step, how.run, is_affine};
            multiply_runs<ByteReader, Narrow, Halves, Rows, Prefetches>(
                s.sums + r * kTileCols, input(s, r) + i * input_step, x_stride, runs, next);
          }
        });
  }
};

template <class T, class Out>
void linear(ThreadPool& pool, Result<T, Out> result, const T* input, int64_t input_stride,
            QuantizedMatrix w, InputRows M) {
  QuantizedMatmul matmul{w};
  char* x = pool.shared.get<char>(M * matmul.x_stride);
  pool.for_each_row(M, 2 * w.K, [&](int64_t m) {
    quantize_input(x + m * matmul.x_stride, input + m * input_stride, w, matmul.how);
  });
  matmul.x = x;
  auto body = [&](const KSlice& s, char* spare) {
    matmul.multiply(s, spare);
    if (s.is_last) result.write(s, 0, s.rows);
  };
  for_each_k_slice(pool, M, w.data, w.panels(), w.steps(), w.step_bytes,
                   matmul.spare_per_step(M.most), body);
}
