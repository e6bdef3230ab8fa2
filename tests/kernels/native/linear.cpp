// Tests write_rows, embedding and linear, for float and quantized weights.
#include "linear.h"

#include "check.h"
#include "quantized_linear.h"
#include "rotated.h"

constexpr int64_t kGap = 3;  // padding elements between the rows of an input

// Packs the matrix whole, then backwards in uneven chunks as for a fused layer. Both must match.
template <class T, class W>
auto pack(W w, const std::vector<T>& rows) {
  using Element = std::remove_pointer_t<decltype(w.data)>;
  std::vector<Element> whole(w.bytes() / sizeof(Element)), pieces = whole;
  ThreadPool one(1), three(3);
  w.data = whole.data();
  write_rows(one, w, 0, rows.data(), w.N);
  w.data = pieces.data();
  for (int64_t end = w.N, first; end; end = first) {
    first = std::max<int64_t>(0, end - 37);
    write_rows(three, w, first, slice(rows, first * w.K, (end - first) * w.K).data(), end - first);
  }
  CHECK(same_bits(whole, pieces));
  return whole;
}

template <class T, class W>
std::vector<T> read_back(W w) {
  Ints ids(w.N);
  for (int64_t n = 0; n < w.N; n++) ids[n] = w.N - 1 - n;
  std::vector<T> reversed = nans<T>(w.N * w.K), rows = reversed;
  ThreadPool pool(2);
  embedding(pool, reversed.data(), ids.data(), w, w.N);
  for (int64_t n = 0; n < w.N; n++) std::copy_n(&reversed[n * w.K], w.K, &rows[ids[n] * w.K]);
  return rows;
}

template <class Out, class T, class W>
std::vector<Out> multiply(W w, const std::vector<T>& x, const T* bias, int threads) {
  const int64_t M = x.size() / w.K, stride = w.K + kGap;
  std::vector<T> spaced = nans<T>(M * stride - kGap);
  for (int64_t m = 0; m < M; m++) std::copy_n(&x[m * w.K], w.K, &spaced[m * stride]);
  std::vector<Out> out = nans<Out>(M * w.N);
  ThreadPool pool(threads);
  linear(pool, Result<T, Out>{out.data(), w.N, bias}, spaced.data(), stride, w, M);
  return out;
}

// `tolerance` is relative to the expected magnitude of an output: the norm of its input row.
template <class Out>
void check_matmul(const std::vector<Out>& out, const Doubles& x, const Doubles& weights,
                  const Doubles& bias, int64_t K, double tolerance) {
  const int64_t M = x.size() / K, N = weights.size() / K;
  auto dot = [K](const double* a, const double* b) {
    double sum = 0;
    for (int64_t k = 0; k < K; k++) sum += a[k] * b[k];
    return sum;
  };
  for (int64_t m = 0; m < M; m++) {
    const double* row = &x[m * K];
    const double slack = tolerance * std::sqrt(dot(row, row)) + 1e-6;
    for (int64_t n = 0; n < N; n++)
      CHECK(is_near(out[m * N + n], dot(row, &weights[n * K]) + bias[n], slack));
  }
}

template <class T, class W>
void check_linear(W w, const Doubles& weights, const std::vector<T>& x, double tolerance) {
  const int64_t N = w.N, K = w.K, M = x.size() / K;
  const std::vector<T> bias = random_values<T>(N), out = multiply<T>(w, x, bias.data(), 1);
  const std::vector<float> logits = multiply<float, T>(w, x, nullptr, 1);
  check_matmul(out, widen(x), weights, widen(bias), K, tolerance);
  check_matmul(logits, widen(x), weights, Doubles(N), K, tolerance);

  CHECK(same_bits(out, multiply<T>(w, x, bias.data(), 3)));
  for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 9, 13, 25}) {
    if (rows >= M) break;
    const std::vector<T> last = slice(x, (M - rows) * K, rows * K);
    CHECK(same_bits(multiply<float, T>(w, last, nullptr, 1 + rows % 2),
                    slice(logits, (M - rows) * N, rows * N)));
  }
}

template <class T>
void test_floats(int64_t M, int64_t N, int64_t K) {
  CASE("%s, M %ld, N %ld, K %ld", kName<T>, M, N, K);
  const std::vector<T> rows = random_values<T>(N * K);
  Matrix<T> w{nullptr, N, K};
  std::vector<T> packed = pack(w, rows);
  w.data = packed.data();
  CHECK(same_bits(read_back<T>(w), rows));
  check_linear(w, widen(rows), random_values<T>(M * K), 3e-5);
}

template <class T>
void test_integers(int64_t M, int64_t N, int64_t K, int64_t bits) {
  CASE("%s in %ld bits, M %ld, N %ld, K %ld", kName<T>, bits, M, N, K);
  std::vector<T> rows = random_values<T>(N * K);
  const Scheme int8{Code::kInt8, Scales::kFloat16, 256, 0, false, false, true};
  const Scheme int4{Code::kInt4, Scales::kInt8, 32, 256, true, false, true};
  QuantizedMatrix w{bits == 8 ? int8 : int4, nullptr, N, K};
  std::vector<char> packed = pack(w, rows);
  w.data = packed.data();

  const Doubles original = widen(rows), rounded = widen(read_back<float>(w));
  const std::vector<T> embedded = read_back<T>(w);
  double error = 0, size = 0;
  for (int64_t i = 0; i < N * K; i++) {
    error += (rounded[i] - original[i]) * (rounded[i] - original[i]);
    size += original[i] * original[i];
    CHECK(is_near(embedded[i], rounded[i], 1e-7));
  }
  CHECK(std::sqrt(error / size) < (bits == 8 ? 0.008 : 0.09));
  check_linear(w, rounded, random_values<T>(M * K), 0.04);  // the input is quantized too

  // A single 1 per Hadamard block quantizes without loss, so here the matmul must be exact.
  std::vector<T> x(M * K);
  for (int64_t m = 0; m < M; m++)
    for (int64_t k = 0; k < K; k += kHadamardSize)
      x[m * K + k + random_bits() % std::min(kHadamardSize, K - k)] = narrow<T>(m % 2 ? -1 : 1);
  check_matmul(multiply<float, T>(w, x, nullptr, 2), widen(x), rounded, Doubles(N), K, 3e-5);

  // Integers cannot hold NaN, yet a NaN must reach the outputs that depend on it, and no others.
  rows.back() = x.front() = nans<T>(1)[0];
  packed = pack(w, rows), w.data = packed.data();
  const std::vector<float> out = multiply<float, T>(w, x, nullptr, 1);
  for (int64_t i = 0; i < M * N; i++) CHECK(std::isnan(out[i]) == (i < N || i % N == N - 1));
}

// Random codes with valid scales. The embedding tells their weights, and Python tests check that.
void test_scheme(Scheme scheme, int64_t M, int64_t N, int64_t K) {
  CASE("code %d, scales %d, group %ld, K %ld", int(scheme.code), int(scheme.scales), scheme.group,
       K);
  std::vector<uint8_t> codes(N * K);
  for (uint8_t& code : codes) code = random_bits() % (1 << scheme.bits());
  // As any type of scale, these bytes give weights of about 1 or less.
  const uint8_t lowest = std::array{0x3a, 0x1c, 0x04, 0x30, 0x79}[int(scheme.scales)];
  std::vector<char> scales(4 * N * K),
      blocks(4 * N * K, scheme.scales == Scales::kInt8 ? 0x10 : 0x3d);
  for (char& byte : scales) byte = lowest + random_bits() % 2;
  QuantizedMatrix w{scheme, nullptr, N, K};
  std::vector<char> packed(w.bytes());
  w.data = packed.data();
  ThreadPool pool(2);
  const QuantizedRows rows{
      codes.data(), {scales.data(), scales.data()}, {blocks.data(), blocks.data()}};
  write_quantized(pool, w, 0, rows, N);
  const Doubles weights = widen(read_back<float>(w));
  const double largest =
      std::abs(*std::ranges::max_element(weights, {}, [](double x) { return std::abs(x); }));
  CHECK(largest > 0);
  check_linear(w, weights, random_values<float>(M * K), 0.03 * largest);
}

int main() {
  for (const Scheme& scheme :
       {Scheme{Code::kInt4, Scales::kFloat32, 128},
        Scheme{Code::kInt4, Scales::kInt8, 32, 256, true},
        Scheme{Code::kInt5, Scales::kFloat16, 32, 0, true},
        Scheme{Code::kInt6, Scales::kInt8, 16, 256}, Scheme{Code::kInt8, Scales::kFloat16, 32},
        Scheme{Code::kNl4, Scales::kInt8, 32, 256}, Scheme{Code::kFp4, Scales::kE8m0, 32},
        Scheme{Code::kFp4, Scales::kE4m3, 16}})
    for (int64_t K : {96, 512}) test_scheme(scheme, 14, 21, K);

  // M, N, K: tiny, odd, whole tiles, two blocks of rows, and several K slices.
  constexpr int64_t kShapes[][3] = {{1, 1, 1},     {7, 5, 3},    {26, 70, 97}, {14, 64, 256},
                                    {197, 66, 18}, {10, 9, 384}, {7, 2, 22001}};
  for_each_format([&]<class T>() {
    for (const auto& [M, N, K] : kShapes) {
      test_floats<T>(M, N, K);
      test_integers<T>(M, N, K, 8);
      test_integers<T>(M, N, K, 4);
    }
  });
}
