// Tests dtype conversions, exp2, the norms and the activations.
#include "elementwise.h"

#include "check.h"

template <class T>
uint16_t stored(float x) {
  T out;
  store(&out, splat(x), 1);
  return out.bits;
}

// Checks every value of a 16-bit dtype, and the rounding around each midpoint between values.
template <class T>
void test_conversions() {
  CASE("%s conversions", kName<T>);
  std::vector<T> all(1 << 16);
  for (size_t i = 0; i < all.size(); i++) all[i].bits = i;
  std::vector<float> loaded(all.size());
  convert(loaded.data(), all.data(), all.size());
  for (size_t i = 0; i < all.size(); i++) {
    const float x = widen(all[i]);
    if (std::isnan(x)) {
      CHECK(std::isnan(loaded[i]) && std::isnan(widen(T{stored<T>(x)})));
      continue;
    }
    CHECK(std::bit_cast<uint32_t>(loaded[i]) == std::bit_cast<uint32_t>(x));
    if (kHasBf16Dot && std::abs(x) < 0x1p-126f) continue;  // AVX512-BF16 flushes subnormals
    CHECK(stored<T>(x) == i);
    if (std::isinf(x)) continue;
    const double next = widen(all[i + 1]);
    const float middle = x + (std::isinf(next) ? x - widen(all[i - 1]) : next - x) / 2;
    const uint32_t bits = std::bit_cast<uint32_t>(middle);
    CHECK(stored<T>(middle) == i + i % 2);
    CHECK(stored<T>(std::bit_cast<float>(bits - 1)) == i);
    CHECK(stored<T>(std::bit_cast<float>(bits + 1)) == i + 1);
  }
  for (uint32_t nan : {0x7f800001u, 0x7fffffffu, 0xffffffffu})
    CHECK(std::isnan(widen(T{stored<T>(std::bit_cast<float>(nan))})));
  CHECK(widen(T{stored<T>(std::numeric_limits<float>::max())}) == kInfinity);
}

void test_exponential() {
  CASE("exp2");
  for (float x = -125; x < 127; x += 0.0137f)
    CHECK(is_near(exp2(splat(x))[0], std::exp2(double(x)), 2e-7 * std::exp2(x)));
  CHECK(exp2(splat(0))[0] == 1 && exp2(splat(-127))[0] == 0 && exp2(splat(-kInfinity))[0] == 0);
  CHECK(std::isnan(exp2(splat(NAN))[0]));
  CHECK(sigmoid(splat(1e30f))[0] == 1 && sigmoid(splat(-1e30f))[0] < 1e-37f);
}

template <class T>
void check_norm(const T* out, const double* x, const Doubles& weight, double eps) {
  const int64_t N = weight.size();
  double squares = 0;
  for (int64_t i = 0; i < N; i++) squares += x[i] * x[i];
  for (int64_t i = 0; i < N; i++)
    CHECK(is_near(out[i], x[i] / std::sqrt(squares / N + eps) * weight[i], 1e-5));
}

template <class T>
void test_rows(int64_t M, int64_t N) {
  CASE("%s, M %ld, N %ld", kName<T>, M, N);
  constexpr float kEps = 0.01f;
  const int64_t stride = 2 * N + 3;  // two heads and a gap
  const std::vector<T> x = random_values<T>(M * stride - 3);
  const std::vector<float> weight = random_values<float>(N);
  std::vector<T> normed = nans<T>(M * 2 * N), gated = nans<T>(M * N), started = gated,
                 added = gated;
  std::vector<float> residual = nans<float>(M * N);
  auto run = [&](int threads, int64_t first, int64_t rows) {
    ThreadPool pool(threads);
    const T* in = &x[first * stride];
    float* sums = &residual[first * N];
    rms_norm<T>(pool, &normed[first * 2 * N], {in, stride, 2, N}, weight.data(), kEps, rows);
    silu_and_mul<T>(pool, &gated[first * N], {in, stride, 2, N}, rows);
    add_rms_norm<T>(pool, &started[first * N], sums, true, {in, stride, 1, N}, weight.data(), kEps,
                    rows);
    add_rms_norm<T>(pool, &added[first * N], sums, false, {in + N, stride, 1, N}, weight.data(),
                    kEps, rows);
  };
  run(3, 0, M);

  const Doubles exact = widen(x), norm_weights = widen(weight), sums = widen(residual);
  for (int64_t m = 0; m < M; m++) {
    const double *a = &exact[m * stride], *b = a + N;
    check_norm(&normed[m * 2 * N], a, norm_weights, kEps);
    check_norm(&normed[m * 2 * N + N], b, norm_weights, kEps);
    check_norm(&started[m * N], a, norm_weights, kEps);
    check_norm(&added[m * N], &sums[m * N], norm_weights, kEps);
    for (int64_t i = 0; i < N; i++) {
      CHECK(is_near(residual[m * N + i], a[i] + b[i], 0));
      CHECK(is_near(gated[m * N + i], a[i] / (1 + std::exp(-a[i])) * b[i], 1e-5));
    }
  }

  const std::vector<T> together[] = {normed, gated, started, added};
  for (int64_t m = 0; m < M; m++) run(1, m, 1);
  CHECK(same_bits(normed, together[0]) && same_bits(gated, together[1]));
  CHECK(same_bits(started, together[2]) && same_bits(added, together[3]));
}

template <class T>
void test_layer_norm_and_gelu(int64_t M, int64_t N) {
  CASE("%s, LayerNorm and GELU, N %ld", kName<T>, N);
  const std::vector<T> x = random_values<T>(M * N);
  const std::vector<float> weight = random_values<float>(N), bias = random_values<float>(N);
  std::vector<T> normed = nans<T>(M * N), gelu = normed, tanh_gelu = normed, scaled = normed;
  std::vector<float> stream = nans<float>(M * N);
  ThreadPool pool(3);
  const Heads<const T> in{x.data(), N, 1, N};
  add_layer_norm<T>(pool, normed.data(), stream.data(), true, in, weight.data(), bias.data(), 0.01f,
                    false, M);
  activate<T>(pool, gelu.data(), in, Activation::kGelu, M);
  activate<T>(pool, tanh_gelu.data(), in, Activation::kGeluTanh, M);
  scale_and_add<T>(pool, scaled.data(), in, 1.5f, x.data(), M);
  soft_cap(pool, stream.data(), 0.5f, N, M);

  const Doubles exact = widen(x);
  for (int64_t m = 0; m < M; m++) {
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < N; i++) mean += exact[m * N + i] / N;
    for (int64_t i = 0; i < N; i++) variance += std::pow(exact[m * N + i] - mean, 2) / N;
    for (int64_t i = 0, at = m * N; i < N; i++, at++) {
      const double a = exact[at], y = 0.7978845608 * (a + 0.044715 * a * a * a);
      CHECK(
          is_near(normed[at], (a - mean) / std::sqrt(variance + 0.01) * weight[i] + bias[i], 1e-5));
      CHECK(is_near(gelu[at], a * (1 + std::erf(a / std::sqrt(2.0))) / 2, 1e-5));
      CHECK(is_near(tanh_gelu[at], a * (1 + std::tanh(y)) / 2, 1e-5));
      CHECK(is_near(scaled[at], 2.5 * a, 1e-5));
      CHECK(is_near(stream[at], 0.5 * std::tanh(a / 0.5), 1e-5));
    }
  }
}

int main() {
  for (int64_t N : {7, 33}) for_each_format([&]<class T>() { test_layer_norm_and_gelu<T>(3, N); });
  for (int64_t N : {1, 7, 16, 33, 1001}) for_each_format([&]<class T>() { test_rows<T>(20, N); });
  test_conversions<bf16>();
  test_conversions<fp16>();
  test_exponential();
}
