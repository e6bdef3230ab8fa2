// Attention over the paged cache, for prefill and decode alike. Reference: paged_attention.
//
// A row is one query head of one token; the rows that share a KV head are multiplied together.
// Keys are cut into segments at fixed positions. A segment gives each row a Partial, and these are
// folded from left to right. So a row's bits depend neither on the other rows, nor on whether one
// thread did all its segments.
#pragma once

#include <vector>

#include "kv_cache.h"

constexpr int64_t kSegment = 256;
constexpr int64_t kSegmentPages = kSegment / kPageTokens;

struct AttentionBatch {
  const int32_t *query_start, *seq_lens, *slots, *block_table;
  int64_t table_stride, num_kv_heads, window;  // a window of 0 is none
  float scale, soft_cap;                       // so is a cap of 0
  bool is_causal = true;                       // if not, every query stands at the last key
};

// Softmax so far, in powers of 2: 16 floats with the largest score and the sum of the weights,
// then the weighted sum of the values.
struct Partial {
  float* data;

  static int64_t floats(int64_t width) { return 16 + width; }
  float& largest() const { return data[0]; }
  float& total() const { return data[1]; }
  float* values() const { return data + 16; }

  void clear() const { total() = 0; }

  void fold(Partial next, int64_t width) const {
    if (next.total() == 0) return;  // the row sees none of that segment
    if (total() == 0) return (void)std::memcpy(data, next.data, floats(width) * sizeof(float));
    float top = std::max(largest(), next.largest());
    Vec ours = exp2(splat(largest() - top)), theirs = exp2(splat(next.largest() - top));
    for (int64_t d = 0; d < width; d += kLanes)
      store(values() + d, mul_add(load(values() + d), ours, load(next.values() + d) * theirs));
    total() = total() * ours[0] + next.total() * theirs[0];
    largest() = top;
  }
};

template <class T>
class Attention {
 public:
  Attention(T* out, Heads<const T> q, KVCache<T> cache, AttentionBatch batch)
      : out_(out),
        q_(q),
        cache_(cache),
        batch_(batch),
        group_(q.count / batch.num_kv_heads),
        width_(cache.width()),
        partial_floats_(Partial::floats(width_)) {}

  void run(ThreadPool& pool, int64_t num_tokens) const {
    std::vector<Task> whole = plan(num_tokens);
    if (whole.empty()) return;
    if (int64_t(whole.size()) >= 8 * pool.size() || pool.size() == 1) {
      pool.for_each(whole.size(), [&](int64_t i, Scratch& scratch) {
        attend(whole[i], size_t(i + 1) < whole.size() ? &whole[i + 1] : nullptr, nullptr, scratch);
      });
      return;
    }
    // Too few tasks to share out evenly: make one of each segment, and fold them afterwards.
    std::vector<Task> pieces;
    std::vector<int64_t> offsets = {0}, first_piece;
    for (const Task& task : whole) {
      first_piece.push_back(pieces.size());
      for (int64_t s = task.first_segment; s < task.end_segment; s++) {
        pieces.push_back(task);
        pieces.back().first_segment = s, pieces.back().end_segment = s + 1;
        offsets.push_back(offsets.back() + task.rows * partial_floats_);
      }
    }
    float* partials = pool.shared.get<float>(offsets.back());
    pool.for_each(pieces.size(), [&](int64_t i, Scratch& scratch) {
      const Task* next = size_t(i + 1) < pieces.size() ? &pieces[i + 1] : nullptr;
      attend(pieces[i], next, partials + offsets[i], scratch);
    });
    pool.for_each_row(whole.size(), offsets.back() / whole.size(), [&](int64_t i) {
      const Task& task = whole[i];
      float* folded = partials + offsets[first_piece[i]];
      for (int64_t s = 1; s < task.end_segment - task.first_segment; s++)
        for (int64_t r = 0; r < task.rows; r++)
          row(folded, r).fold(row(partials + offsets[first_piece[i] + s], r), width_);
      write_out(task, folded);
    });
  }

 private:
  using A = Operand<T>;

  // Some consecutive tokens of one request, against one KV head.
  struct Task {
    const int32_t* blocks;
    int64_t head, first_token, first_position, rows, first_segment, end_segment;
  };

  // The pages that a task reads in one segment. Keys count from the segment's start.
  struct Segment {
    T* pages[kSegmentPages];
    int64_t start, first_page, end_page;

    // A tile of keys may reach past the ends, where any page will do.
    Segment& padded() {
      std::fill(pages, pages + first_page, pages[first_page]);
      std::fill(pages + end_page, pages + kSegmentPages, pages[end_page - 1]);
      return *this;
    }
  };

  std::vector<Task> plan(int64_t num_tokens) const {
    // Enough rows to reuse a segment from the cache, in whole register tiles.
    const int64_t tokens_per_task = round_up(ceil_div(96, group_), kTileRows);
    std::vector<Task> tasks;
    for (int64_t s = 0; batch_.query_start[s] < num_tokens; s++) {
      const int32_t* blocks = batch_.block_table + batch_.slots[s] * batch_.table_stride;
      const int64_t end = batch_.query_start[s + 1];
      for (int64_t head = 0; head < batch_.num_kv_heads && batch_.seq_lens[s]; head++)
        for (int64_t token = batch_.query_start[s]; token < end; token += tokens_per_task) {
          int64_t count = std::min(tokens_per_task, end - token);
          int64_t position = batch_.seq_lens[s] - (batch_.is_causal ? end - token : 1);
          Task task{blocks, head, token, position, count * group_, first_key(position) / kSegment};
          task.end_segment = ceil_div(end_key(task), kSegment);
          tasks.push_back(task);
        }
    }
    return tasks;
  }

  // Leaves the task's Partials in `keep`, or if that is null, writes its output.
  void attend(const Task& task, const Task* next_task, float* keep, Scratch& scratch) const {
    const int64_t gathered_floats = is_paged() ? 0 : kSegment * 2 * width_;
    float* memory = scratch.get<float>(kTileRows * (2 * kSegment + partial_floats_) +
                                       task.rows * (width_ + partial_floats_) + gathered_floats);
    auto take = [&](int64_t floats) { return (memory += floats) - floats; };
    float *scores = take(kTileRows * kSegment), *fresh = take(kTileRows * partial_floats_);
    A *weights = (A*)take(kTileRows * kSegment), *queries = (A*)take(task.rows * width_);
    float* folded = keep ? keep : take(task.rows * partial_floats_);
    T* gathered = (T*)take(gathered_floats);

    for (int64_t r = 0; r < task.rows; r++) {
      const T* query = q_.at(task.first_token + r / group_, task.head * group_ + r % group_);
      convert(queries + r * width_, query, q_.D);
      row(folded, r).clear();
    }
    const int64_t passes = ceil_div(task.rows, kTileRows);
    for (int64_t s = task.first_segment; s < task.end_segment; s++) {
      const Segment segment = is_paged() ? locate(task, s) : gather(task, s, gathered);
      Segment upcoming = segment;
      if (is_paged() && s + 1 < task.end_segment)
        upcoming = locate(task, s + 1);
      else if (is_paged() && next_task)
        upcoming = locate(*next_task, next_task->first_segment);
      for (int64_t p = 0; p < passes; p++) {
        const int64_t first = task.rows * p / passes, rows = task.rows * (p + 1) / passes - first;
        // The keys that each row sees, and that any of them does.
        int64_t from[kTileRows], to[kTileRows];
        int64_t position = task.first_position + batch_.is_causal * (first / group_),
                head = first % group_;
        for (int64_t r = 0; r < rows; r++, head++) {
          if (head == group_) position += batch_.is_causal, head = 0;
          from[r] = std::clamp<int64_t>(first_key(position) - segment.start, 0, kSegment);
          to[r] = std::clamp<int64_t>(position + 1 - segment.start, 0, kSegment);
        }
        const int64_t begin = from[0] / kPageTokens * kPageTokens, end = to[rows - 1];
        if (from[0] >= end) continue;
        with_constant<kTileRows>(rows, [&]<int Rows>() {
          score<Rows>(scores, queries + first * width_, segment, begin, end);
          softmax<Rows>(fresh, weights, scores, begin, end, from, to);
          for (int64_t d = 0; d < q_.D; d += kTileCols)
            with_constant<kTileVecs>(ceil_div(q_.D - d, kLanes), [&]<int Vecs>() {
              weigh<Rows, Vecs>(fresh, weights, segment, upcoming, begin, end, d);
            });
        });
        for (int64_t r = 0; r < rows; r++) row(folded, first + r).fold(row(fresh, r), width_);
      }
    }
    if (!keep) write_out(task, folded);
  }

  // scores [Rows][kSegment] = queries * keys. Meanwhile the same pages' values are fetched.
  template <int Rows>
  __attribute__((noinline)) void score(float* scores, const A* queries, const Segment& segment,
                                       int64_t begin, int64_t end) const {
    const int64_t width = width_, D = q_.D, to_values = cache_.half_page() * sizeof(T);
    for (int64_t key = begin / kTileCols * kTileCols; key < end; key += kTileCols) {
      const T* columns[kTileVecs];
      UNROLL for (int v = 0; v < kTileVecs; v++) columns[v] =
          segment.pages[uint64_t(key + v * kLanes) / kPageTokens] +
          v * kLanes % kPageTokens * kDepth<T>;
      Tile<Rows, kTileVecs> tile{};
      for (int64_t d = 0; d < D; d += kDepth<T>) {
        if constexpr (Rows < kTileRows || kLanes < 16) {
          UNROLL for (int v = 0; v < kTileVecs; v += kPageTokens / kLanes)
              prefetch(uintptr_t(columns[v] + d * kPageTokens) + to_values);
        }
        tile.multiply(queries + d, width, [&](int v) { return columns[v] + d * kPageTokens; });
      }
      tile.for_each([&](Vec& sum, int r, int c) { store(scores + r * kSegment + key + c, sum); });
    }
  }

  // The weights for the keys from `begin` to `end`, of which row r sees from[r] to to[r]. The rows
  // go side by side, as one alone would wait on its own results.
  template <int Rows>
  __attribute__((noinline)) void softmax(float* fresh, A* weights, float* scores, int64_t begin,
                                         int64_t end, const int64_t* from,
                                         const int64_t* to) const {
    for (int r = 0; r < Rows; r++) cap_and_mask(scores + r * kSegment, begin, end, from[r], to[r]);
    const float scale = batch_.soft_cap ? kLog2e : batch_.scale * kLog2e;
    Vec top[Rows], total[Rows] = {};
    UNROLL for (int r = 0; r < Rows; r++) top[r] = splat(-kInfinity);
    for (int64_t i = begin; i < end; i += kLanes)
      UNROLL for (int r = 0; r < Rows; r++) top[r] = max(top[r], load(scores + r * kSegment + i));
    UNROLL for (int r = 0; r < Rows; r++) top[r] =
        splat(from[r] < to[r] ? max_lane(top[r]) * scale : 0);
    for (int64_t i = begin; i < end; i += kLanes) UNROLL for (int r = 0; r < Rows; r++) {
        const Vec weight = exp2<T>(mul_add(load(scores + r * kSegment + i), splat(scale), -top[r]));
        total[r] += weight;
        store(weights + r * kSegment + i, weight);
      }
    UNROLL for (int r = 0; r < Rows; r++) row(fresh, r).largest() = top[r][0],
                                                     row(fresh, r).total() = sum_lanes(total[r]);
  }

  ALWAYS_INLINE void cap_and_mask(float* scores, int64_t begin, int64_t end, int64_t from,
                                  int64_t to) const {
    if (const float cap = batch_.soft_cap) {
      for (int64_t i = begin; i < end; i += kLanes)
        store(scores + i, cap * (2 * sigmoid(load(scores + i) * (2 * batch_.scale / cap)) - 1));
    }
    auto hide_unseen = [&](int64_t i) {
      IntVec key = lane_indices() + int32_t(i);
      IntVec seen = (key >= int32_t(from)) & (key < int32_t(to));
      store(scores + i, seen ? load(scores + i) : splat(-kInfinity));
    };
    for (int64_t i = begin; i < std::min(from, end); i += kLanes) hide_unseen(i);
    for (int64_t i = std::max(begin, to / kLanes * kLanes); i < end; i += kLanes) hide_unseen(i);
  }

  // The values of `fresh`, from dimension d on = weights * values. Meanwhile the keys of the
  // upcoming segment are fetched.
  template <int Rows, int Vecs>
  __attribute__((noinline)) void weigh(float* fresh, const A* weights, const Segment& segment,
                                       const Segment& upcoming, int64_t begin, int64_t end,
                                       int64_t d) const {
    constexpr int kVecElements = kLanes * kDepth<T>;
    const int64_t width = width_, half_page = cache_.half_page();
    Tile<Rows, Vecs> tile{};
    for (int64_t key = begin; key < end;) {
      const int64_t page = key / kPageTokens;
      const T* values = segment.pages[page] + half_page + d * kDepth<T>;
      const T* next_keys =
          upcoming.pages[std::clamp(page, upcoming.first_page, upcoming.end_page - 1)];
      const uintptr_t to_next_keys =
          uintptr_t(next_keys) - uintptr_t(segment.pages[page] + half_page);
      for (int64_t stop = std::min(end, key + kPageTokens); key < stop; key += kDepth<T>) {
        if constexpr (Rows < kTileRows || kLanes < 16) {
          UNROLL for (size_t byte = 0; byte < Vecs * kVecElements * sizeof(T); byte += 64)
              prefetch(uintptr_t(values) + to_next_keys + byte);
        }
        tile.multiply(weights + key, kSegment, [&](int v) { return values + v * kVecElements; });
        values += width * kDepth<T>;
      }
    }
    tile.for_each([&](Vec& sum, int r, int c) { store(row(fresh, r).values() + d + c, sum); });
  }

  void write_out(const Task& task, float* folded) const {
    for (int64_t r = 0; r < task.rows; r++) {
      int64_t token = task.first_token + r / group_, head = task.head * group_ + r % group_;
      T* out = out_ + (token * q_.count + head) * q_.D;
      const Partial partial = row(folded, r);
      const float scale = 1 / partial.total();
      for (int64_t d = 0; d < q_.D; d += kLanes)
        store(out + d, load(partial.values() + d) * scale, q_.D - d);
    }
  }

  // Whether pages start at multiples of 16 positions, and can be read where they lie.
  bool is_paged() const { return cache_.block_size % kPageTokens == 0; }

  Segment bounds(const Task& task, int64_t s) const {
    Segment segment;
    segment.start = s * kSegment;
    int64_t first = std::max<int64_t>(first_key(task.first_position) - segment.start, 0);
    segment.first_page = first / kPageTokens;
    segment.end_page =
        std::min(ceil_div(end_key(task) - segment.start, kPageTokens), kSegmentPages);
    return segment;
  }

  Segment locate(const Task& task, int64_t s) const {
    Segment segment = bounds(task, s);
    const uint32_t block_size = cache_.block_size;
    for (int64_t page = segment.first_page; page < segment.end_page; page++) {
      uint32_t key = segment.start + page * kPageTokens;
      segment.pages[page] = cache_.page(task.blocks[key / block_size], task.head, key % block_size);
    }
    return segment.padded();
  }

  // Other block sizes pay for a copy into whole pages, and get the same bits.
  Segment gather(const Task& task, int64_t s, T* memory) const {
    Segment segment = bounds(task, s);
    for (int64_t page = segment.first_page; page < segment.end_page; page++) {
      T* to = segment.pages[page] = memory + page * 2 * cache_.half_page();
      std::fill_n(to, 2 * cache_.half_page(), T{});
      for (int64_t token = 0; token < kPageTokens; token++) {
        int64_t key = segment.start + page * kPageTokens + token, offset = key % cache_.block_size;
        if (key < first_key(task.first_position) || key >= end_key(task)) continue;
        T* from = cache_.page(task.blocks[key / cache_.block_size], task.head, offset);
        for (int64_t d = 0; d < q_.D; d++) {
          cache_.key(to, token, d) = cache_.key(from, offset % kPageTokens, d);
          cache_.value(to, token, d) = cache_.value(from, offset % kPageTokens, d);
        }
      }
    }
    return segment.padded();
  }

  int64_t first_key(int64_t position) const {
    return batch_.window ? std::max<int64_t>(0, position - batch_.window + 1) : 0;
  }
  int64_t end_key(const Task& task) const {
    return task.first_position + (batch_.is_causal ? task.rows / group_ : 1);
  }
  Partial row(float* partials, int64_t r) const { return {partials + r * partial_floats_}; }

  T* out_;
  Heads<const T> q_;
  KVCache<T> cache_;
  AttentionBatch batch_;
  int64_t group_, width_, partial_floats_;
};
