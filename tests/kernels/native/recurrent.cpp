// Tests the recurrent kernels against plain loops, and that chunks and drafts change no bit.
#include "recurrent.h"

#include "check.h"

struct Sizes {
  int64_t key_heads, heads, key_dim, value_dim, width;
  bool is_mamba = false;  // the key heads are then its groups, qkv its xbc, and a its dt
};

// The new tokens of a step, and the draft tokens after them.
struct Step {
  int32_t count, accepted, rejected;
};

template <class T>
struct Layer : Sizes {
  static constexpr int64_t kTokens = 15, kMaxDrafts = 2;
  const int64_t C = 2 * key_heads * key_dim + heads * value_dim, N = heads * value_dim;
  const int64_t stride = C + 2 * heads;  // a token is its qkv, b and a
  const std::vector<T> inputs = random_values<T>(kTokens * stride);
  const std::vector<float> weight = random_values<float>(width * C);
  const std::vector<float> a_log = random_values<float>(heads);
  const std::vector<float> dt_bias = random_values<float>(heads);
  const std::vector<float> skip = random_values<float>(heads), bias = random_values<float>(C);

  struct Result {
    std::vector<T> qkv, out;
    std::vector<float> state;
  };

  // The request is in slot 1. A padding request follows it, and must leave slot 0 alone.
  Result run(int threads, std::vector<Step> steps) const {
    const int64_t ring_rows = width - 1 + kMaxDrafts, log_rows = 2 * kMaxDrafts + 1;
    const int64_t state_size = heads * key_dim * round_up(value_dim, kStripCols);
    std::vector<T> ring = nans<T>(2 * ring_rows * C), log = nans<T>(2 * log_rows * stride);
    Result result{{}, {}, nans<float>(2 * state_size)};
    int32_t done = 0, replayed = 0;
    for (const Step step : steps) {
      const int32_t kept = step.count + step.accepted, M = kept + step.rejected;
      std::vector<T> x = nans<T>(M * stride), qkv = nans<T>(M * C), out = nans<T>(M * N);
      std::copy_n(&inputs[done * stride], kept * stride, x.data());
      const Ints starts = {0, M, M}, lengths = {done + M, 0}, slots = {1, 0};
      const Ints num_replayed = {replayed, 0}, num_drafts = {M - step.count, 0};
      const Requests requests{starts.data(), lengths.data(), slots.data(), 2};
      ThreadPool pool(threads);
      causal_conv<T>(pool, qkv.data(), {x.data(), stride, 1, C}, weight.data(), width,
                     is_mamba ? bias.data() : nullptr, true,
                     {ring.data(), ring_rows * C, ring_rows, C}, requests);
      if (is_mamba)
        SelectiveScan<T>{out.data(),
                         {qkv.data(), C, 1, C},
                         {&x[C + heads], stride, 1, heads},
                         a_log.data(),
                         dt_bias.data(),
                         skip.data(),
                         result.state.data(),
                         state_size,
                         {log.data(), log_rows * stride, log_rows, C + heads},
                         num_replayed.data(),
                         num_drafts.data(),
                         key_heads,
                         key_dim,
                         value_dim}
            .run(pool, requests);
      else
        GatedDeltaRule<T>{out.data(),
                          {qkv.data(), C, 1, C},
                          {&x[C], stride, 1, heads},
                          {&x[C + heads], stride, 1, heads},
                          a_log.data(),
                          dt_bias.data(),
                          result.state.data(),
                          state_size,
                          {log.data(), log_rows * stride, log_rows, stride},
                          num_replayed.data(),
                          num_drafts.data(),
                          key_heads,
                          key_dim,
                          value_dim}
            .run(pool, requests);
      std::copy_n(qkv.begin(), kept * C, std::back_inserter(result.qkv));
      std::copy_n(out.begin(), kept * N, std::back_inserter(result.out));
      done += kept, replayed = step.accepted;
    }
    CHECK(same_bits(slice(result.state, 0, state_size), nans<float>(state_size)));
    return result;
  }

  void check_conv(const Result& result) const {
    for (int64_t t = 0; t < kTokens; t++)
      for (int64_t c = 0; c < C; c++) {
        double sum = is_mamba ? bias[c] : 0;
        for (int64_t back = 0; back <= std::min(t, width - 1); back++)
          sum += widen(inputs[(t - back) * stride + c]) * weight[(width - 1 - back) * C + c];
        CHECK(is_near(result.qkv[t * C + c], sum / (1 + std::exp(-sum)), 1e-5));
      }
  }

  void check_delta_rule(const Result& result, int64_t head) const {
    Doubles state(key_dim * value_dim);
    for (int64_t t = 0; t < kTokens; t++) {
      const int64_t own = t * C + head / (heads / key_heads) * key_dim;
      const Doubles q = unit(result.qkv, own), k = unit(result.qkv, own + key_heads * key_dim);
      const double b = widen(inputs[t * stride + C + head]);
      const double dt = widen(inputs[t * stride + C + heads + head]) + dt_bias[head];
      const double decay = std::exp(-std::exp(a_log[head]) * std::log1p(std::exp(dt)));
      for (int64_t j = 0; j < value_dim; j++) {
        double* column = &state[j * key_dim];
        double delta = widen(result.qkv[t * C + C - N + head * value_dim + j]), sum = 0;
        for (int64_t i = 0; i < key_dim; i++) delta -= k[i] * (column[i] *= decay);
        for (int64_t i = 0; i < key_dim; i++)
          sum += q[i] * (column[i] += k[i] * delta / (1 + std::exp(-b)));
        CHECK(is_near(result.out[t * N + head * value_dim + j], sum / std::sqrt(key_dim), 1e-5));
      }
    }
  }

  void check_scan(const Result& result, int64_t head) const {
    Doubles state(key_dim * value_dim);
    for (int64_t t = 0; t < kTokens; t++) {
      const T* b = &result.qkv[t * C + N + head / (heads / key_heads) * key_dim];
      const T* c = b + key_heads * key_dim;
      const double dt = widen(inputs[t * stride + C + heads + head]) + dt_bias[head];
      const double step = std::log1p(std::exp(dt)), decay = std::exp(-std::exp(a_log[head]) * step);
      for (int64_t j = 0; j < value_dim; j++) {
        const double x = widen(result.qkv[t * C + head * value_dim + j]);
        double *column = &state[j * key_dim], sum = skip[head] * x, magnitude = 1;
        for (int64_t i = 0; i < key_dim; i++) {
          column[i] = column[i] * decay + widen(b[i]) * step * x;
          sum += widen(c[i]) * column[i], magnitude += std::abs(widen(c[i]) * column[i]);
        }
        CHECK(is_near(result.out[t * N + head * value_dim + j], sum, 1e-5 * magnitude));
      }
    }
  }

  Doubles unit(const std::vector<T>& values, int64_t start) const {
    Doubles x = widen(slice(values, start, key_dim));
    double squares = 1e-6;
    for (double value : x) squares += value * value;
    for (double& value : x) value /= std::sqrt(squares);
    return x;
  }
};

template <class T>
void test_layer(Sizes sizes) {
  CASE("%s, mamba %d, key_dim %ld, value_dim %ld", kName<T>, sizes.is_mamba, sizes.key_dim,
       sizes.value_dim);
  const Layer<T> layer{sizes};
  const auto whole = layer.run(1, {{layer.kTokens, 0, 0}});
  layer.check_conv(whole);
  for (int64_t head = 0; head < sizes.heads; head++)
    sizes.is_mamba ? layer.check_scan(whole, head) : layer.check_delta_rule(whole, head);
  const auto cut = layer.run(3, {{1, 0, 0}, {1, 2, 0}, {1, 1, 1}, {1, 0, 2}, {8, 0, 0}});
  CHECK(same_bits(cut.qkv, whole.qkv) && same_bits(cut.out, whole.out));
  CHECK(same_bits(cut.state, whole.state));
}

template <class T>
void test_gate(int64_t N, int64_t width, bool is_silu) {
  CASE("%s, gate, N %ld, width %ld", kName<T>, N, width);
  constexpr int64_t M = 3;
  const std::vector<T> x = random_values<T>(M * N), other = random_values<T>(M * N);
  const std::vector<T> gates = random_values<T>(M * width);
  std::vector<T> out = nans<T>(M * N);
  ThreadPool pool(3);
  gate<T>(pool, out.data(), {x.data(), N, 1, N}, {gates.data(), width, 1, width},
          is_silu ? Gate::kSilu : Gate::kSigmoid, is_silu ? nullptr : other.data(), M);
  for (int64_t i = 0; i < M * N; i++) {
    const double g = widen(gates[i / N * width + i % width]);
    const double gated = widen(x[i]) / (1 + std::exp(-g));
    CHECK(is_near(out[i], is_silu ? gated * g : gated + widen(other[i]), 1e-5));
  }
}

int main() {
  for_each_format([]<class T>() {
    for (Sizes sizes : {Sizes{1, 1, 1, 1, 1}, {2, 6, 20, 70, 4}, {1, 8, 33, 128, kMaxConvWidth}})
      for (const bool is_mamba : {false, true}) {
        sizes.is_mamba = is_mamba;
        test_layer<T>(sizes);
      }
    test_gate<T>(37, 37, true);
    test_gate<T>(37, 1, false);
  });
}
