// Attention's two matmuls over an int8 KV cache. Reference: int8_cache.py.
//
// The left operands, queries and softmax weights, are rounded to bytes with a scale for each run.
// The scales are chosen so that a run's products add up in 16 bits. Those sums are exact, and runs
// lie at fixed positions, so a row's bits still do not depend on the other rows.
#pragma once

#include "int8_cache.h"
#include "segment.h"

// One run of a row of a left operand.
struct Run {
  char bytes[kRunLength];
  float scale;
  uint32_t start;  // for a query: the ByteSums that cancel the 128 which was added to the keys
};

// Quantizes a transformed query, whose bytes are signed.
inline void quantize_query(Run* runs, const float* query, int64_t width) {
  for (const float* x = query; x < query + width; x += kRunLength, runs++) {
    // dot_bytes multiplies two neighbors by keys of up to 255, so together they may reach 128.
    Vec pairs{}, zero{};
    UNROLL for (int i = 0; i < kRunLength; i += kLanes) {
      const Vec size = abs(load(x + i));
      pairs = max(pairs, size + swap_lanes(size, 1)), zero = mul_add(size, Vec{}, zero);
    }
    // `zero` passes a NaN on.
    runs->scale = std::max(max_lane(pairs) / 127, half_norm(x) / kQueryNorm) + sum_lanes(zero);
    const float inverse = 1 / std::max(runs->scale, kSmallestScale);
    UNROLL for (int i = 0; i < kRunLength; i += kLanes)
        store_bytes(runs->bytes + i, nearest_byte(load(x + i) * inverse));
    ByteSums excess{};
    UNROLL for (int i = 0; i < kRunLength; i += 4) excess =
        dot_bytes(excess, Bits{} + 0x80808080, Bits{} + read<uint32_t>(runs->bytes + i));
    runs->start = ((Bits)-excess)[0];
  }
}

// Computes a tile of rows against one segment.
class Int8Attention {
 public:
  using Segment = Pages<int8_t>;

  // Prefetches `upcoming`, unless that is null.
  Int8Attention(const KVCache<int8_t>& cache, const Segment& segment, const Segment* upcoming)
      : cache_(cache), segment_(segment), upcoming_(upcoming) {}

  // Fills the Partials `fresh`. Row r sees the keys from[r] to to[r], and its query's runs are
  // `query_stride` bytes after the previous row's.
  template <int Rows>
  __attribute__((noinline)) void attend(float* fresh, float* scores, const Run* queries,
                                        int64_t query_stride, Softmax softmax, const int64_t* from,
                                        const int64_t* to) const {
    const int64_t begin = from[0] / kRunLength * kRunLength;
    const int64_t end = round_up(to[Rows - 1], kRunLength), width = cache_.width();
    Run weights[Rows][kSegment / kRunLength];
    score<Rows>(scores, queries, query_stride, begin, end);
    softmax.run<Rows, bf16>(fresh, scores, scores, begin, end, from, to);
    for (int64_t key = begin; key < end; key += kRunLength)
      quantize_weights<Rows>(weights, scores, key, from[0], to[Rows - 1]);
    for (int r = 0; r < Rows; r++)
      for (int64_t d = 0; d < width; d += kLanes)
        store(Partial{fresh + r * softmax.partial_floats}.values() + d, Vec{});
    for (int64_t d = 0; d < width; d += kTileCols)
      with_constant<kTileCols / 16>((width - d) / 16, [&]<int Sixteens>() {
        weigh<Rows, Sixteens * 16 / kLanes>(Partial{fresh}.values() + d, softmax.partial_floats,
                                            weights, begin, end, d);
      });
  }

 private:
  static constexpr int kSteps = kRunLength / 4;
  // The weights of half a run add up to this, and rounding adds at most 8. 258 * 127 < 2^15.
  static constexpr float kWeightSum = 250;

  // scores [Rows][kSegment] = queries * keys
  template <int Rows>
  __attribute__((noinline)) void score(float* scores, const Run* queries, int64_t query_stride,
                                       int64_t begin, int64_t end) const {
    constexpr int kPages = kTileCols / kPageTokens, kPageVecs = kPageTokens / kLanes;
    const int64_t runs = ceil_div(cache_.width(), kRunLength);
    for (int64_t key = begin / kTileCols * kTileCols; key < end; key += kTileCols) {
      int8_t* const* pages = segment_.pages + key / kPageTokens;
      UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int c = 0; c < kTileCols; c += kLanes)
          store(scores + r * kSegment + key + c, Vec{});
      // A last run of 16 dimensions reads on into the page's values, and multiplies them by zeros.
      for (int64_t run = 0; run < runs; run++) {
        const int64_t offset = run * kRunLength * kPageTokens;
        auto query = [&](int r) { return (const Run*)((char*)queries + r * query_stride) + run; };
        if (upcoming_)
          UNROLL for (int p = 0; p < kPages; p++) prefetch_run(key / kPageTokens + p, offset);
        ByteSums sums[Rows][kTileVecs];
        UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < kTileVecs; v++)
            sums[r][v] = (ByteSums)(Bits{} + query(r)->start);
        UNROLL for (int step = 0; step < kSteps; step++) {
          Bits keys[kTileVecs];
          UNROLL for (int v = 0; v < kTileVecs; v++) keys[v] = read<Bits>(
              pages[v / kPageVecs] + offset + (step * kPageTokens + v % kPageVecs * kLanes) * 4);
          UNROLL for (int r = 0; r < Rows; r++) {
            const Bits quad = Bits{} + read<uint32_t>(query(r)->bytes + 4 * step);
            UNROLL for (int v = 0; v < kTileVecs; v++) sums[r][v] =
                dot_bytes(sums[r][v], keys[v], quad);
          }
        }
        auto add = [&](auto finish) {
          UNROLL for (int r = 0; r < Rows; r++) {
            const Vec scale = splat(query(r)->scale);
            UNROLL for (int v = 0; v < kTileVecs; v++) {
              float* to = scores + r * kSegment + key + v * kLanes;
              store(to, finish(mul_add(to_floats(sums[r][v]), scale, load(to)), v));
            }
          }
        };
        if (run + 1 < runs)
          add([](Vec sum, int) { return sum; });
        else
          add([&](Vec sum, int v) {
            return sum * load(cache_.key_scales(pages[v / kPageVecs]) + v % kPageVecs * kLanes);
          });
      }
    }
  }

  // Quantizes the run at `key` of each row's weights, times the values' scales, to unsigned bytes.
  template <int Rows>
  ALWAYS_INLINE void quantize_weights(Run (*runs)[kSegment / kRunLength], const float* weights,
                                      int64_t key, int32_t from, int32_t to) const {
    RunFloats scales, x;
    UNROLL for (int i = 0; i < kRunVecs; i++) {
      const int32_t first = key + i * kLanes;
      int8_t* page = segment_.pages[first / kPageTokens];
      scales[i] = load(cache_.value_scales(page) + i * kLanes % kPageTokens);
      // The scale of a token that was never written may be NaN, and 0 * NaN is NaN.
      const IntVec keys = lane_indices() + first;
      if (key < from || key + kRunLength > to)
        scales[i] = (keys >= from) & (keys < to) ? scales[i] : Vec{};
    }
    for (int r = 0; r < Rows; r++) {
      UNROLL for (int i = 0; i < kRunVecs; i++) x[i] =
          load(weights + r * kSegment + key + i * kLanes) * scales[i];
      const Vec sum = larger_half([&](int i) { return x[i]; }) + kSmallestScale;
      const Vec inverse = kWeightSum / sum;
      UNROLL for (int i = 0; i < kRunVecs; i++) x[i] *= inverse;
      store_unsigned_bytes(runs[r][key / kRunLength].bytes, x);
      runs[r][key / kRunLength].scale = sum[0] * (1 / kWeightSum);
    }
  }

  // out [Rows][stride] += weights * values, for a tile of dimensions from d.
  template <int Rows, int Vecs>
  __attribute__((noinline)) void weigh(float* out, int64_t stride,
                                       const Run (*weights)[kSegment / kRunLength], int64_t begin,
                                       int64_t end, int64_t d) const {
    const int64_t width = cache_.width(), first = cache_.half_page() + 4 * d;
    for (int64_t run = begin / kRunLength; run < end / kRunLength; run++) {
      int8_t* const* pages = segment_.pages + 2 * run;
      if (upcoming_) UNROLL for (int p = 0; p < 2; p++) prefetch_values<Vecs>(2 * run + p, d);
      ByteSums sums[Rows][Vecs] = {};
      UNROLL for (int step = 0; step < kSteps; step++) {
        Bits values[Vecs];
        UNROLL for (int v = 0; v < Vecs; v++) values[v] =
            read<Bits>(pages[step / 4] + first + (step % 4 * width + v * kLanes) * 4);
        UNROLL for (int r = 0; r < Rows; r++) {
          const Bits quad = Bits{} + read<uint32_t>(weights[r][run].bytes + 4 * step);
          UNROLL for (int v = 0; v < Vecs; v++) sums[r][v] = dot_bytes(sums[r][v], quad, values[v]);
        }
      }
      UNROLL for (int r = 0; r < Rows; r++) {
        const Vec scale = splat(weights[r][run].scale);
        UNROLL for (int v = 0; v < Vecs; v++) {
          float* to = out + r * stride + v * kLanes;
          store(to, mul_add(to_floats(sums[r][v]), scale, load(to)));
        }
      }
    }
  }

  ALWAYS_INLINE void prefetch_run(int64_t page, int64_t offset) const {
    UNROLL for (int byte = 0; byte < kRunLength * kPageTokens; byte += 64)
        prefetch(uintptr_t(upcoming_->pages[page]) + offset + byte);
  }
  template <int Vecs>
  ALWAYS_INLINE void prefetch_values(int64_t page, int64_t d) const {
    const uintptr_t at = uintptr_t(upcoming_->pages[page]) + cache_.half_page() + d * kPageTokens;
    UNROLL for (int byte = 0; byte < Vecs * kLanes * kPageTokens; byte += 64) prefetch(at + byte);
    if (d == 0) prefetch(at + cache_.half_page()), prefetch(at + cache_.half_page() + 64);
  }

  const KVCache<int8_t>& cache_;
  const Segment& segment_;
  const Segment* upcoming_;
};
