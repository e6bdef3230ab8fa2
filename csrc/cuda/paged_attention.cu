// Paged decode attention: one new token per request. Reference: paged_attention in
// minivllm/kernels/reference.py. minivllm/kernels/cuda compiles and launches it, and defines:
//   QUERY_FORMAT, CACHE_FORMAT  types of formats.h
//   HEAD_DIM, BLOCK_SIZE        a multiple of kVector up to 256; tokens in a block of the cache
//   HEADS                       query heads per thread block, which all share one KV head
//   THREADS, MIN_PARTITION      threads per block; the fewest keys that are worth a partition
//   SOFT_CAP                    whether scores are capped
//
// The kernel is memory-bound. A thread block loads each key and value once, into registers, for all
// its query heads. A *team* of adjacent threads spans one key, so its loads are coalesced. Each
// team runs an online softmax over its own keys, and the teams' states are merged at the end.
#include "formats.h"

using Query = QUERY_FORMAT;
using Cache = CACHE_FORMAT;

// Mirrored by _Arguments in minivllm/kernels/cuda/attention.py.
struct Arguments {
  Query::Bits* out;          // [T, heads, D]
  const Query::Bits* q;      // [T, heads, D], with the strides below
  const Cache::Bits* cache;  // [blocks, 2, BLOCK_SIZE, kv_heads, D]
  const int* query_start;    // [S + 1]
  const int* seq_lens;       // [S]
  const int* slots;          // [S]
  const int* block_table;    // [slots, table_stride]
  float* partial_out;        // [S, heads, partitions, D]
  float* partial_lse;        // [S, heads, partitions]: each partition's log-sum-exp, in base 2
  long long q_token_stride, q_head_stride, block_stride, table_stride;
  int num_heads, num_kv_heads, num_partitions, window;
  float scale, soft_cap;
};

__device__ constexpr int round_up_to_power_of_2(int n) {
  return n <= 1 ? 1 : 2 * round_up_to_power_of_2((n + 1) / 2);
}

constexpr int kTeamSize = round_up_to_power_of_2(HEAD_DIM / kVector);
constexpr int kTeams = THREADS / kTeamSize;
// Keys that a team loads before it uses any: enough bytes in flight to hide memory latency.
constexpr int kKeys = sizeof(Cache::Bits) == 4 ? 2 : 4;
constexpr int kKeysPerRound = kTeams * kKeys;
constexpr float kLog2E = 1.4426950408889634f;
// The initial running max. It is finite, so that a team with no keys gives no NaN.
constexpr float kLowest = -1e30f;
constexpr float kMasked = -3e38f;

// A request's visible keys, cut into split-KV partitions. The grid depends only on shapes, so that
// a CUDA graph can replay it; the sequence length decides here how many partitions have work.
struct Partitions {
  int begin, end, length, count;

  __device__ Partitions(const Arguments& a, int request) {
    end = a.seq_lens[request];
    begin = max(0, end - a.window);
    int share = max(MIN_PARTITION, (end - begin + a.num_partitions - 1) / a.num_partitions);
    length = (share + kKeysPerRound - 1) / kKeysPerRound * kKeysPerRound;
    count = (end - begin + length - 1) / length;  // 0 for a padding request
  }
};

// One thread's part of its team's online softmax state, for one query head. Scores are in base 2.
struct Softmax {
  float peak = kLowest, total = 0, weighted[kVector] = {};
};

__device__ inline float team_sum(float x) {
#pragma unroll
  for (int step = kTeamSize / 2; step > 0; step /= 2) x += __shfl_xor_sync(~0u, x, step);
  return x;
}

// Adds the keys [begin, end) to this thread's online softmax state.
__device__ inline void attend(const Arguments& a, int request, int first_head, int begin, int end,
                              Softmax (&softmax)[HEADS]) {
  const int team = threadIdx.x / kTeamSize;
  // If the head size is not a power of 2, spare threads reread dimension 0 with a zero query.
  const bool is_spare = threadIdx.x % kTeamSize * kVector >= HEAD_DIM;
  const int dim = is_spare ? 0 : threadIdx.x % kTeamSize * kVector;

  float q[HEADS][kVector];
  const float scale = is_spare ? 0 : SOFT_CAP ? a.scale / a.soft_cap : a.scale * kLog2E;
  const Query::Bits* token = a.q + a.query_start[request] * a.q_token_stride + dim;
#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      q[h][i] = to_float<Query>(token[(first_head + h) * a.q_head_stride + i]) * scale;
  }

  const int* table = a.block_table + a.slots[request] * a.table_stride;
  const int kv_head = first_head / (a.num_heads / a.num_kv_heads);
  const Cache::Bits* cache = a.cache + kv_head * HEAD_DIM + dim;
  const unsigned token_stride = a.num_kv_heads * HEAD_DIM;

  for (int round = begin; round < end; round += kKeysPerRound) {
    Vector<Cache> keys[kKeys], values[kKeys];
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
      // Past the end, reread the last key: later slots may hold NaN, or have no block allocated.
      const unsigned position = min(round + k * kTeams + team, end - 1);
      const Cache::Bits* key = cache + table[position / BLOCK_SIZE] * a.block_stride +
                               position % BLOCK_SIZE * token_stride;
      keys[k] = *reinterpret_cast<const Vector<Cache>*>(key);
      values[k] = *reinterpret_cast<const Vector<Cache>*>(key + BLOCK_SIZE * token_stride);
    }

    float scores[HEADS][kKeys];
#pragma unroll
    for (int k = 0; k < kKeys; ++k) {
#pragma unroll
      for (int h = 0; h < HEADS; ++h) {
        float score = 0;
#pragma unroll
        for (int i = 0; i < kVector; ++i) score += q[h][i] * keys[k][i];
        score = team_sum(score);
        if (SOFT_CAP) score = a.soft_cap * kLog2E * tanhf(score);
        scores[h][k] = round + k * kTeams + team < end ? score : kMasked;
      }
    }

#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      Softmax& s = softmax[h];
      float peak = s.peak;
#pragma unroll
      for (int k = 0; k < kKeys; ++k) peak = fmaxf(peak, scores[h][k]);
      const float decay = fast_exp2(s.peak - peak);
      s.peak = peak;
      s.total *= decay;
#pragma unroll
      for (int i = 0; i < kVector; ++i) s.weighted[i] *= decay;
#pragma unroll
      for (int k = 0; k < kKeys; ++k) {
        const float weight = fast_exp2(scores[h][k] - peak);
        s.total += weight;
#pragma unroll
        for (int i = 0; i < kVector; ++i) s.weighted[i] += weight * values[k][i];
      }
    }
  }
}

// Merges the teams' softmax states, and calls store(head, dim, output, base-2 log-sum-exp).
template <class Store>
__device__ inline void join_teams(const Softmax (&softmax)[HEADS], Store store) {
  __shared__ float peaks[HEADS][kTeams], totals[HEADS][kTeams];
  __shared__ float weighted[HEADS][kTeams][kTeamSize * kVector];
  const int team = threadIdx.x / kTeamSize, member = threadIdx.x % kTeamSize;
#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
    if (member == 0) peaks[h][team] = softmax[h].peak, totals[h][team] = softmax[h].total;
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      weighted[h][team][member * kVector + i] = softmax[h].weighted[i];
  }
  __syncthreads();

  for (int i = threadIdx.x; i < HEADS * HEAD_DIM; i += THREADS) {
    const int h = i / HEAD_DIM, dim = i % HEAD_DIM;
    float peak = kLowest, total = 0, sum = 0;
    for (int t = 0; t < kTeams; ++t) peak = fmaxf(peak, peaks[h][t]);
    for (int t = 0; t < kTeams; ++t) {
      const float weight = fast_exp2(peaks[h][t] - peak);
      total += weight * totals[h][t];
      sum += weight * weighted[h][t][dim];
    }
    store(h, dim, sum / total, peak + log2f(total));
  }
}

__device__ inline Query::Bits* output_of(const Arguments& a, int request, int head) {
  return a.out + (static_cast<long long>(a.query_start[request]) * a.num_heads + head) * HEAD_DIM;
}

// The index of a head's first partition in partial_lse.
__device__ inline long long partials_of(const Arguments& a, int request, int head) {
  return (static_cast<long long>(request) * a.num_heads + head) * a.num_partitions;
}

// Grid: (heads / HEADS, S). For batches that fill the GPU without split-KV.
extern "C" __global__ void __launch_bounds__(THREADS) decode_single_pass(const Arguments a) {
  const int first_head = blockIdx.x * HEADS, request = blockIdx.y;
  const Partitions keys(a, request);
  if (keys.count == 0) return;
  Softmax softmax[HEADS];
  attend(a, request, first_head, keys.begin, keys.end, softmax);
  join_teams(softmax, [&](int h, int dim, float x, float) {
    output_of(a, request, first_head + h)[dim] = Query::narrow(x);
  });
}

// Grid: (heads / HEADS, S, partitions). Split-KV for a few long contexts; merge_partitions follows.
extern "C" __global__ void __launch_bounds__(THREADS) decode_partitioned(const Arguments a) {
  const int first_head = blockIdx.x * HEADS, request = blockIdx.y, partition = blockIdx.z;
  const Partitions keys(a, request);
  if (partition >= keys.count) return;
  const int begin = keys.begin + partition * keys.length;
  Softmax softmax[HEADS];
  attend(a, request, first_head, begin, min(begin + keys.length, keys.end), softmax);
  join_teams(softmax, [&](int h, int dim, float x, float lse) {
    const long long place = partials_of(a, request, first_head + h) + partition;
    a.partial_out[place * HEAD_DIM + dim] = x;
    if (dim == 0) a.partial_lse[place] = lse;
  });
}

// Grid: (heads, S). Combines the partitions' outputs, weighted by their log-sum-exps.
extern "C" __global__ void __launch_bounds__(THREADS) merge_partitions(const Arguments a) {
  const int head = blockIdx.x, request = blockIdx.y;
  const int count = Partitions(a, request).count;
  if (count == 0) return;
  const long long first = partials_of(a, request, head);
  float peak = kLowest;
  for (int p = 0; p < count; ++p) peak = fmaxf(peak, a.partial_lse[first + p]);
  for (int dim = threadIdx.x; dim < HEAD_DIM; dim += THREADS) {
    float total = 0, sum = 0;
#pragma unroll 8
    for (int p = 0; p < count; ++p) {
      const float weight = fast_exp2(a.partial_lse[first + p] - peak);
      total += weight;
      sum += weight * a.partial_out[(first + p) * HEAD_DIM + dim];
    }
    output_of(a, request, head)[dim] = Query::narrow(sum / total);
  }
}
