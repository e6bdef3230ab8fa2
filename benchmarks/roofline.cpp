// The two ceilings of this machine: memory read bandwidth and peak multiply-add rate.
//   g++ -O2 -march=native -fopenmp roofline.cpp -o roofline && ./roofline
// Prints one JSON object. A rate appears only if the processor has its instruction.
#ifdef __x86_64__
#include <immintrin.h>
#endif
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>

using Line = uint64_t[8];
volatile uint64_t sink;

template <class Work>
double best_seconds(Work work) {
  double best = 1e9;
  for (int run = 0; run < 5; run++) {
    double start = omp_get_wtime();
#pragma omp parallel
    work();
    best = std::min(best, omp_get_wtime() - start);
  }
  return best;
}

// Each thread reads its share as some sequential streams, with or without asking ahead; what is
// best differs by processor. One word of a cache line brings all of it.
double read_gigabytes_per_second() {
  const size_t bytes = size_t{1} << 30;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, bytes, MADV_HUGEPAGE);
  memset(memory, 1, bytes);
  double best = 0;
  for (size_t ahead : {0, 12, 64}) {
    for (size_t streams : {1, 2, 3, 4, 8}) {
      double seconds = best_seconds([&] {
        size_t length = bytes / sizeof(Line) / omp_get_num_threads() / streams;
        const Line* mine = static_cast<Line*>(memory) + length * streams * omp_get_thread_num();
        uint64_t sum = 0;
        for (size_t i = 0; i < length; i++) {
          for (size_t s = 0; s < streams; s++) {
            if (ahead) __builtin_prefetch(mine + s * length + i + ahead, 0, 2);
            sum += mine[s * length + i][0];
          }
        }
        sink = sum;
      });
      best = std::max(best, bytes / seconds / 1e9);
    }
  }
  return best;
}

// Independent accumulators, so that the rate is bound by throughput and not by latency.
template <class Vector, int Chains, class Step>
double giga_ops_per_second(int ops_per_step, Step step) {
  const long rounds = 10'000'000;
  double seconds = best_seconds([&] {
    Vector operand{}, sums[Chains]{};
    asm volatile("" : "+v"(operand));
    for (long i = 0; i < rounds; i++) {
#pragma GCC unroll 24
      for (int c = 0; c < Chains; c++) {
        Vector sum = step(sums[c], operand);
        asm volatile("" : "+v"(sum));
        sums[c] = sum;
      }
    }
  });
  return 1e-9 * rounds * Chains * ops_per_step * omp_get_max_threads() / seconds;
}

int main() {
  printf("{\"threads\": %d, \"read_gb_s\": %.1f", omp_get_max_threads(),
         read_gigabytes_per_second());
#if defined(__AVX512F__)
  printf(", \"fp32_gop_s\": %.0f", giga_ops_per_second<__m512, 16>(32, [](__m512 s, __m512 x) {
           return _mm512_fmadd_ps(x, x, s);
         }));
#elif defined(__FMA__)
  printf(", \"fp32_gop_s\": %.0f", giga_ops_per_second<__m256, 12>(16, [](__m256 s, __m256 x) {
           return _mm256_fmadd_ps(x, x, s);
         }));
#endif
#ifdef __AVX512BF16__
  printf(", \"bf16_gop_s\": %.0f", giga_ops_per_second<__m512, 16>(64, [](__m512 s, __m512 x) {
           return _mm512_dpbf16_ps(s, (__m512bh)x, (__m512bh)x);
         }));
#endif
#ifdef __AVX512VNNI__
  printf(", \"int8_gop_s\": %.0f", giga_ops_per_second<__m512i, 16>(128, [](__m512i s, __m512i x) {
           return _mm512_dpbusd_epi32(s, x, x);
         }));
#elif defined(__AVX2__)
  printf(", \"int8_gop_s\": %.0f", giga_ops_per_second<__m256i, 12>(64, [](__m256i s, __m256i x) {
           return _mm256_add_epi32(s, _mm256_madd_epi16(_mm256_maddubs_epi16(s, x), x));
         }));
  // Products with 4-bit codes are small enough to be summed in 16 bits.
  printf(", \"int4_gop_s\": %.0f", giga_ops_per_second<__m256i, 12>(64, [](__m256i s, __m256i x) {
           return _mm256_add_epi16(s, _mm256_maddubs_epi16(s, x));
         }));
#endif
  puts("}");
}
