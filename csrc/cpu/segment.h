// One segment of attention's keys: its pages, its softmax, and the state that it gives a row.
#pragma once

#include "cascade.h"
#include "kv_cache.h"

constexpr int64_t kSegmentPages = kSegment / kPageTokens;

// The KV pages that a task reads in one segment. Key indices are relative to the segment.
template <class S>
struct Pages {
  S* pages[kSegmentPages];
  int64_t start, first_page, end_page;

  // A key tile may overrun the valid pages. Those keys are masked, so any valid page will do.
  Pages& padded() {
    std::fill(pages, pages + first_page, pages[first_page]);
    std::fill(pages + end_page, pages + kSegmentPages, pages[end_page - 1]);
    return *this;
  }
};

// One row's online softmax state, in base 2: a header of 16 floats with the running max and the sum
// of the weights, then the accumulator (the weighted sum of the values).
struct Partial {
  float* data;

  static int64_t floats(int64_t width) { return 16 + width; }
  float& largest() const { return data[0]; }
  float& total() const { return data[1]; }
  float* values() const { return data + 16; }

  void clear() const { total() = 0; }

  void fold(Partial next, int64_t width) const {
    if (next.total() == 0) return;  // that segment is fully masked for this row
    if (total() == 0) return (void)std::memcpy(data, next.data, floats(width) * sizeof(float));
    float top = std::max(largest(), next.largest());
    Vec own_scale = exp2(splat(largest() - top)), next_scale = exp2(splat(next.largest() - top));
    for (int64_t d = 0; d < width; d += kLanes)
      store(values() + d,
            mul_add(load(values() + d), own_scale, load(next.values() + d) * next_scale));
    total() = total() * own_scale[0] + next.total() * next_scale[0];
    largest() = top;
  }
};

// Turns a segment's scores [rows][kSegment] into weights, and fills the headers of its Partials.
struct Softmax {
  float score_scale, soft_cap;  // a soft cap of 0 is disabled
  int64_t partial_floats;

  // Softmax weights for the keys `begin` to `end`, of which row r sees from[r] to to[r]. The rows
  // are interleaved to hide instruction latency, as each row alone is one dependency chain.
  template <int Rows, class Precision, class A>
  __attribute__((noinline)) void run(float* fresh, A* weights, float* scores, int64_t begin,
                                     int64_t end, const int64_t* from, const int64_t* to) const {
    const Vec factor = splat(scale());
    Vec top[Rows], total[Rows] = {};
    find_largest<Rows>(top, scores, begin, end, from, to);
    for (int64_t i = begin; i < end; i += kLanes) UNROLL for (int r = 0; r < Rows; r++) {
        const Vec weight =
            exp2<Precision>(mul_add(load(scores + r * kSegment + i), factor, -top[r]));
        total[r] += weight;
        store(weights + r * kSegment + i, weight);
      }
    UNROLL for (int r = 0; r < Rows; r++) {
      const Partial partial{fresh + r * partial_floats};
      partial.largest() = top[r][0], partial.total() = sum_lanes(total[r]);
    }
  }

  // What turns a capped score into an exponent of 2.
  float scale() const { return soft_cap ? kLog2e : score_scale * kLog2e; }

  // Caps and masks the scores in place, and finds each row's largest exponent.
  template <int Rows>
  ALWAYS_INLINE void find_largest(Vec* top, float* scores, int64_t begin, int64_t end,
                                  const int64_t* from, const int64_t* to) const {
    for (int r = 0; r < Rows; r++) cap_and_mask(scores + r * kSegment, begin, end, from[r], to[r]);
    Vec largest[Rows];
    UNROLL for (int r = 0; r < Rows; r++) largest[r] = splat(-kInfinity);
    for (int64_t i = begin; i < end; i += kLanes)
      UNROLL for (int r = 0; r < Rows; r++) largest[r] =
          max(largest[r], load(scores + r * kSegment + i));
    UNROLL for (int r = 0; r < Rows; r++) top[r] =
        splat(from[r] < to[r] ? max_lane(largest[r]) * scale() : 0);
  }

  ALWAYS_INLINE void cap_and_mask(float* scores, int64_t begin, int64_t end, int64_t from,
                                  int64_t to) const {
    if (const float cap = soft_cap) {
      for (int64_t i = begin; i < end; i += kLanes)
        store(scores + i, cap * (2 * sigmoid(load(scores + i) * (2 * score_scale / cap)) - 1));
    }
    auto hide_unseen = [&](int64_t i) {
      IntVec key = lane_indices() + int32_t(i);
      IntVec seen = (key >= int32_t(from)) & (key < int32_t(to));
      store(scores + i, seen ? load(scores + i) : splat(-kInfinity));
    };
    for (int64_t i = begin; i < std::min(from, end); i += kLanes) hide_unseen(i);
    for (int64_t i = std::max(begin, to / kLanes * kLanes); i < end; i += kLanes) hide_unseen(i);
  }
};

// Prefetches the upcoming segment at the pace at which the current one is read. It takes a cache
// line from each of 8 pages in turn, which on a Zen 3 is 1.3 times as fast as page after page.
template <class S>
class PagePrefetcher {
 public:
  // The current segment is read `passes` times.
  PagePrefetcher(const Pages<S>& upcoming, int64_t page_size, int64_t passes)
      : pages_(upcoming.pages + upcoming.first_page / kWays * kWays),
        end_(upcoming.pages + upcoming.end_page),
        page_bytes_(page_size * sizeof(S)),
        pace_(passes * kWays * 64) {}

  ALWAYS_INLINE void advance(int64_t bytes_read) {
    for (credit_ += bytes_read; credit_ >= pace_ && pages_ < end_; credit_ -= pace_) {
      UNROLL for (int i = 0; i < kWays; i++) prefetch(uintptr_t(pages_[i]) + offset_);
      if ((offset_ += 64) >= page_bytes_) pages_ += kWays, offset_ = 0;
    }
  }

 private:
  static constexpr int kWays = 8;
  S *const *pages_, *const *end_;
  int64_t page_bytes_, pace_, offset_ = 0, credit_ = 0;
};
