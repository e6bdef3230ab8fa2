// Tests LoRA with two adapter slots. The second adapter has rank 0 for one part of the output.
#include "lora.h"

#include "check.h"

template <class T>
void test_layer(int64_t K, int32_t first_width, int32_t second_width) {
  CASE("%s, K %ld, widths %d and %d", kName<T>, K, first_width, second_width);
  constexpr int M = 20, kRanks[2][2] = {{4, 12}, {0, 8}};
  const Ints bounds = {0, first_width, first_width + second_width};
  const int64_t N = bounds[2], a_stride = round_up(K, kLoraPanel);
  const int64_t slot_stride = kLoraPanel + 16 * (a_stride + round_up(N, kLoraPanel));
  std::vector<T> data = random_values<T>(2 * slot_stride);
  const LoraLayer<T> w{data.data(), slot_stride, 1, 2, K};
  for (int slot = 0; slot < 2; slot++)
    for (int part = 0, start = 1; part < 2; part++) {
      const int rank = kRanks[slot][part];
      T* first = &data[slot * slot_stride];
      write((char*)first + (1 + part) * sizeof(LoraEntry), LoraEntry{rank, start, 0.125f, 0});
      for (int j = 0; j < rank; j++)
        std::fill_n(first + start * kLoraPanel + j * a_stride + K, a_stride - K, T{});
      start +=
          rank * (a_stride / kLoraPanel + ceil_div(bounds[part + 1] - bounds[part], kLoraPanel));
    }

  // The last token has no adapter, and the second tile lists a token beyond the input.
  std::vector<LoraTile> tiles = {{0, 16, {}}, {1, 4, {16, 17, 18, M}}, {}};
  for (int m = 0; m < 16; m++) tiles[0].tokens[m] = m;
  const std::vector<T> x = random_values<T>(M * K), before = random_values<T>(M * N);
  std::vector<T> together = before, alone = before;
  ThreadPool pool(3);
  add_lora<T>(pool, together.data(), x.data(), K, nullptr, w, bounds.data(), tiles.data(), M);

  for (int m = 0; m < M - 1; m++) {
    const int slot = m / 16;
    for (int part = 0; part < 2; part++) {
      const int rank = kRanks[slot][part];
      const T *a = w.a(slot, part), *b = a + rank * a_stride;
      Doubles hidden(rank);
      for (int j = 0; j < rank; j++)
        for (int64_t k = 0; k < K; k++)
          hidden[j] += widen(x[m * K + k]) * widen(a[j * a_stride + k]);
      for (int n = 0; n < bounds[part + 1] - bounds[part]; n++) {
        const int64_t place = m * N + bounds[part] + n;
        double sum = widen(before[place]);
        for (int j = 0; j < rank; j++)
          sum +=
              hidden[j] / 8 * widen(b[(n / kLoraPanel * rank + j) * kLoraPanel + n % kLoraPanel]);
        CHECK(is_near(together[place], sum, 1e-4));
      }
    }
    ThreadPool single(1);
    const LoraTile one[] = {{slot, 1, {0}}, {}};
    add_lora<T>(single, &alone[m * N], &x[m * K], K, nullptr, w, bounds.data(), one, 1);
  }
  CHECK(same_bits(together, alone));
}

int main() {
  for_each_format([]<class T>() {
    test_layer<T>(1, 1, 3);
    test_layer<T>(64, 64, 16);
    test_layer<T>(133, 301, 7);
  });
}
