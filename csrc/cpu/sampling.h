// Sampling, logprobs, penalties and token masks on a row of logits, without sorting the vocabulary.
// References: apply_penalties, apply_masks, sample and logprobs in reference.py; gumbel.py.
#pragma once

#include <bit>
#include <cmath>
#include <numeric>

#include "thread_pool.h"

constexpr int32_t kNoToken = -1;

class Logits {
 public:
  Logits(const float* data, int64_t size) : data_(data), size_(size) {
    Vec largest = splat(-kInfinity);
    IntVec broken{};
    for_each([&](int64_t, Vec x) { largest = max(x, largest), broken |= x != x; });
    largest_ = any(broken) ? std::nanf("") : max_lane(largest);
  }

  int32_t sample(float temperature, int64_t top_k, float top_p, float min_p, uint64_t key,
                 Scratch& scratch) const {
    if (!std::isfinite(largest_)) return kNoToken;
    if (temperature == 0) return argmax();

    float* weights = scratch.get<float>(round_up(size_, kLanes));
    const float floor = top_k > 0 && top_k < size_ ? kth_largest(top_k) : -kInfinity;
    Vec total{};
    for_each([&](int64_t i, Vec x) {
      Vec weight = exp2((x - largest_) * (kLog2e / temperature));
      weight = (x >= floor) & (weight >= min_p) ? weight : Vec{};
      store(weights + i, weight);
      total += weight;
    });
    // Top-p by rejection: a Gumbel-max winner inside the nucleus is also the nucleus's winner. If
    // it is outside, so is every token that is no likelier, so drop them and retry on the same
    // noise.
    for (float above = -kInfinity;;) {
      const int32_t winner = gumbel_max(weights, above, key);
      above = data_[winner];
      if (top_p >= 1 || above == largest_) return winner;
      Vec likelier{};
      for_each([&](int64_t i, Vec x) { likelier += x > above ? load(weights + i) : Vec{}; });
      if (sum_lanes(likelier) < top_p * sum_lanes(total)) return winner;
    }
  }

  // Fills ids and logprobs [1 + k] with `token`, then the top k tokens. Returns the token's rank.
  int32_t logprobs(int32_t token, int64_t k, int32_t* ids, float* logprobs,
                   Scratch& scratch) const {
    ids[0] = token;
    std::iota(ids + 1, ids + 1 + k, 0);
    if (k && !std::isnan(largest_)) {
      const float floor = k < size_ ? kth_largest(k) : -kInfinity;
      int32_t *candidates = scratch.get<int32_t>(size_), *end = candidates;
      for (int32_t i = 0; i < size_; i++)
        if (data_[i] >= floor) *end++ = i;
      std::partial_sort_copy(candidates, end, ids + 1, ids + 1 + k, [&](int32_t a, int32_t b) {
        return data_[a] > data_[b] || (data_[a] == data_[b] && a < b);
      });
    }
    Vec total{};
    IntVec likelier{};
    for_each([&](int64_t, Vec x) {
      total += exp2((x - largest_) * kLog2e);
      likelier -= x > data_[token];
    });
    const float log_total = std::log(sum_lanes(total));
    for (int64_t i = 0; i <= k; i++) logprobs[i] = data_[ids[i]] - largest_ - log_total;
    return sum_lanes(likelier) + 1;
  }

 private:
  template <class Visit>
  ALWAYS_INLINE void for_each(Visit visit) const {
    const int64_t whole = size_ / kLanes * kLanes;
    for (int64_t i = 0; i < whole; i += kLanes) visit(i, load(data_ + i));
    if (whole < size_) visit(whole, load(data_ + whole, size_ - whole, -kInfinity));
  }

  int32_t argmax() const {
    int64_t i = 0;
    while (i + kLanes < size_ && !any(load(data_ + i) == largest_)) i += kLanes;
    return std::find(data_ + i, data_ + size_, largest_) - data_;
  }

  // The top-k threshold: a value that only the k largest logits and their ties reach. Found by
  // bisection over float bit patterns, mapped to integers of the same order.
  float kth_largest(int64_t k) const {
    auto reorder = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    auto value = [&](int64_t order) { return std::bit_cast<float>(reorder(order)); };
    int64_t low = reorder(std::bit_cast<int32_t>(-kInfinity));
    int64_t high = reorder(std::bit_cast<int32_t>(largest_));
    while (low < high) {
      const int64_t middle = low + (high - low + 1) / 2;
      const float floor = value(middle);
      IntVec reached{};
      for_each([&](int64_t, Vec x) { reached -= x >= floor; });
      if (sum_lanes(reached) == k) return floor;
      sum_lanes(reached) > k ? low = middle : high = middle - 1;
    }
    return value(low);
  }

  // Gumbel-max as an exponential race: the largest weight / time wins; time = -log(1 - uniform).
  // As time >= uniform, nearly all tokens are ruled out before any logarithm is taken.
  int32_t gumbel_max(const float* weights, float above, uint64_t key) const {
    auto mix = [](Bits x) {
      x = (x ^ x >> 16) * 0x21f0aaadu;
      x = (x ^ x >> 15) * 0x735a2d97u;
      return x ^ x >> 15;
    };
    int32_t winner = kNoToken;
    float best = 0;
    for_each([&](int64_t i, Vec x) {
      Vec weight = x > above ? load(weights + i) : Vec{};
      Bits bits =
          mix(mix((Bits)(lane_indices() + int32_t(i)) ^ uint32_t(key)) + uint32_t(key >> 32));
      Vec uniform = (__builtin_convertvector((IntVec)(bits >> 1), Vec) + 0.5f) * 0x1p-31f;
      if (!any(weight > uniform * (best * 0.999f))) [[likely]]
        return;
      for (int lane = 0; lane < kLanes; lane++) {
        float speed = weight[lane] / -std::log1p(-std::min(uniform[lane], 1 - 0x1p-24f));
        if (speed > best) best = speed, winner = i + lane;
      }
    });
    return winner;
  }

  const float* data_;
  int64_t size_;
  float largest_;  // the max logit, or NaN if any logit is NaN
};

// `tokens` is the request's prompt, then its output.
inline void apply_penalties(float* logits, int64_t vocab_size, const int32_t* tokens,
                            int64_t prompt_len, int64_t seq_len, float repetition, float frequency,
                            float presence, Scratch& scratch) {
  constexpr int32_t kDone = -1;
  int32_t* counts = scratch.get<int32_t>(vocab_size);  // only the entries of `tokens` are used
  for (int64_t i = 0; i < seq_len; i++) counts[tokens[i]] = 0;
  for (int64_t i = prompt_len; i < seq_len; i++) counts[tokens[i]]++;
  for (int64_t i = 0; i < seq_len; i++) {
    int32_t& count = counts[tokens[i]];
    if (count == kDone) continue;
    float& x = logits[tokens[i]];
    x = (x > 0 ? x / repetition : x * repetition) - (count * frequency + (count ? presence : 0));
    count = kDone;
  }
}

// Sets logit i to -inf unless bit i % 32 of word i / 32 is set. Missing words count as 0.
inline void apply_mask(float* logits, int64_t vocab_size, const int32_t* words, int64_t num_words) {
  for (int64_t start = 0; start < vocab_size; start += 32) {
    const uint32_t word = start / 32 < num_words ? words[start / 32] : 0;
    const int64_t count = std::min<int64_t>(32, vocab_size - start);
    if (word == 0) {
      std::fill_n(logits + start, count, -kInfinity);
      continue;
    }
    for (uint32_t banned = ~word; banned && std::countr_zero(banned) < count; banned &= banned - 1)
      logits[start + std::countr_zero(banned)] = -kInfinity;
  }
}
