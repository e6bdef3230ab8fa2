// The indexer of sparse attention. References: kernels/indexer.py. See IndexSpec in types.py.
#pragma once

#include <functional>
#include <numeric>
#include <utility>

#include "kv_cache.h"
#include "recurrent.h"

template <class T>
struct Indexer {
  T* data;  // [blocks, block_size, D]
  int64_t block_stride, block_size, D, group_size, num_selected;

  void cache_keys(ThreadPool& pool, Heads<const T> k, const float* norm_weight, float eps,
                  const float* cos_sin, int64_t rotary_dim, const int32_t* positions,
                  const int32_t* slot_mapping, int64_t M) const {
    auto row = [&](int64_t m) { return at(slot_mapping[m] / block_size, slot_mapping[m]); };
    pool.for_each_row(M, D, [&](int64_t m) {
      if (slot_mapping[m] >= 0) std::copy_n(k.at(m, 0), D, row(m));
    });
    pool.for_each(ceil_div(M, kPageTokens), [&](int64_t task, Scratch& scratch) {
      float *mean = scratch.get<float>(2 * D), *normed = mean + D;
      for (int64_t m = task * kPageTokens; m < std::min(M, (task + 1) * kPageTokens); m++) {
        if (slot_mapping[m] < 0 || (positions[m] + 1) % group_size) continue;
        for (int64_t d = 0; d < D; d += kLanes) {
          Vec sum{};
          for (int64_t i = 0; i < group_size; i++) sum += load(row(m) - i * D + d, D - d);
          store(mean + d, sum / float(group_size), D - d);
        }
        normalize(normed, mean, norm_weight, eps, D);
        const float* angles = cos_sin + (positions[m] + 1 - group_size) * rotary_dim;
        rotate(mean, normed, angles, rotary_dim / 2, D);
        convert(row(m), mean, D);
      }
    });
  }

  // out [M, num_selected]
  void select(ThreadPool& pool, int32_t* out, Heads<const T> q, Requests requests,
              const int32_t* block_table, int64_t table_stride) const {
    std::vector<Query> queries;
    int64_t num_scores = 0;
    for (const Span& span : requests.spans())
      for (int64_t t = 0; t < span.count; t++) {
        int32_t* own = out + (span.row + t) * num_selected;
        const int64_t groups = (span.start + t + 1) / group_size;
        if (groups <= num_selected) {
          std::iota(own, own + num_selected, 0);
          continue;
        }
        const int32_t* blocks = block_table + span.slot * table_stride;
        queries.push_back({span.row + t, groups, num_scores, blocks, own});
        if ((num_scores += groups) >= kWaveScores)
          run_wave(pool, q, std::exchange(queries, {}), std::exchange(num_scores, 0));
      }
    if (num_scores) run_wave(pool, q, queries, num_scores);
  }

 private:
  static constexpr int64_t kWaveScores = 1 << 20;  // bounds the scratch memory
  static constexpr int64_t kTaskGroups = 512, kHeads = 4;

  struct Query {
    int64_t token, groups, first_score;
    const int32_t* blocks;
    int32_t* out;
  };

  T* at(int64_t block, int64_t position) const {
    return data + block * block_stride + position % block_size * D;
  }

  void run_wave(ThreadPool& pool, Heads<const T> q, const std::vector<Query>& queries,
                int64_t num_scores) const {
    float* scores = pool.shared.get<float>(num_scores);
    // Consecutive tasks take the same groups for consecutive tokens, so the keys stay in L2.
    const int64_t count = queries.size();
    const int64_t most = std::ranges::max(queries, {}, &Query::groups).groups;
    pool.for_each(count * ceil_div(most, kTaskGroups), [&](int64_t task, Scratch& scratch) {
      const Query& query = queries[task % count];
      const int64_t first = task / count * kTaskGroups;
      if (first < query.groups) score(scores + query.first_score, q, query, first, scratch);
    });
    pool.for_each(count, [&](int64_t i, Scratch& scratch) {
      choose(queries[i].out, scores + queries[i].first_score, queries[i].groups, scratch);
    });
  }

  void score(float* scores, Heads<const T> q, const Query& query, int64_t first,
             Scratch& scratch) const {
    const int64_t width = round_up(D, kLanes), heads = round_up(q.count, kHeads);
    float* padded = scratch.get<float>(heads * width);  // a head of zeros adds nothing to a score
    std::fill_n(padded, heads * width, 0.f);
    for (int64_t h = 0; h < q.count; h++) convert(padded + h * width, q.at(query.token, h), D);
    auto key_of = [&](int64_t group) {
      const int64_t position = (group + 1) * group_size - 1;
      return at(query.blocks[position / block_size], position);
    };
    for (int64_t g = first; g < std::min(query.groups, first + kTaskGroups); g++) {
      const T *key = key_of(g), *later = key_of(std::min(g + 4, query.groups - 1));
      for (size_t byte = 0; byte < D * sizeof(T); byte += 64) prefetch(uintptr_t(later) + byte);
      float total = 0;
      for (int64_t h = 0; h < heads; h += kHeads) {
        Vec sums[kHeads] = {};
        for (int64_t d = 0; d < D; d += kLanes) {
          const Vec part = load(key + d, D - d);
          UNROLL for (int j = 0; j < kHeads; j++) sums[j] =
              mul_add(part, load(padded + (h + j) * width + d), sums[j]);
        }
        UNROLL for (int j = 0; j < kHeads; j++) total += std::max(0.f, sum_lanes(sums[j]));
      }
      scores[g] = total;  // never NaN, which max drops
    }
  }

  void choose(int32_t* out, const float* scores, int64_t count, Scratch& scratch) const {
    float* sorted = scratch.get<float>(count);
    std::copy_n(scores, count, sorted);
    std::nth_element(sorted, sorted + num_selected - 1, sorted + count, std::greater{});
    const float least = sorted[num_selected - 1];
    int64_t ties = std::count(sorted, sorted + num_selected, least);
    for (int64_t g = 0; g < count; g++)
      if (scores[g] > least || (scores[g] == least && ties-- > 0)) *out++ = g;
  }
};
