// Helpers for the test programs. Buffers have exactly the needed size, and each call gets a new
// thread pool with minimal scratch, so a sanitizer detects any overrun.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "thread_pool.h"

using Doubles = std::vector<double>;
using Ints = std::vector<int32_t>;

inline char current_case[200];
#define CASE(...) std::snprintf(current_case, sizeof current_case, __VA_ARGS__)
#define CHECK(condition) ((condition) ? void() : fail(__FILE__, __LINE__, #condition))

[[noreturn]] inline void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s\n  in: %s\n", file, line, condition, current_case);
  std::_Exit(1);
}

// Fills scratch memory with NaN, so that reading uninitialized scratch corrupts the result.
void* operator new[](size_t size, std::align_val_t alignment) {
  void* memory = size >> 40 ? nullptr : std::aligned_alloc(size_t(alignment), size);
  return memory ? std::memset(memory, 0xff, size) : throw std::bad_alloc();
}
void operator delete[](void* memory, std::align_val_t) noexcept { std::free(memory); }

// Reference implementations of the dtypes, which use none of the code under test.
template <class T>
constexpr int kFractionBits = sizeof(T) == 4            ? 23
                              : std::is_same_v<T, bf16> ? 7
                                                        : 10;
template <class T>
constexpr double kEpsilon = 1.0 / (1 << kFractionBits<T>);
template <class T>
constexpr const char* kName = sizeof(T) == 4            ? "float"
                              : std::is_same_v<T, bf16> ? "bf16"
                                                        : "fp16";

// Calls test<T>() for each dtype in FORMATS. Defining fewer shortens the build.
#ifndef FORMATS
#define FORMATS float, bf16, fp16
#endif
template <class Test>
void for_each_format(Test test) {
  [&]<class... T>() { (test.template operator()<T>(), ...); }.template operator()<FORMATS>();
}

inline double widen(float x) { return x; }
inline double widen(bf16 x) { return std::bit_cast<float>(uint32_t(x.bits) << 16); }
inline double widen(fp16 x) {
  const int exponent = x.bits >> 10 & 31, fraction = x.bits & 1023;
  const double size = exponent == 31  ? (fraction ? NAN : INFINITY)
                      : exponent == 0 ? fraction * 0x1p-24
                                      : (1024 + fraction) * 0x1p-25 * (1 << exponent);
  return x.bits >> 15 ? -size : size;
}

template <class T>
Doubles widen(const std::vector<T>& values) {
  Doubles wide(values.size());
  for (size_t i = 0; i < values.size(); i++) wide[i] = widen(values[i]);
  return wide;
}

// Converts a float to T, rounding toward zero. Used to make test inputs.
template <class T>
T narrow(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x), size = bits & 0x7fffffff;
  if constexpr (std::is_same_v<T, fp16>)
    return {uint16_t((bits >> 16 & 0x8000) | (size < 113u << 23 ? 0 : (size >> 13) - (112 << 10)))};
  else if constexpr (std::is_same_v<T, bf16>)
    return {uint16_t(bits >> 16)};
  else
    return x;
}

inline uint64_t random_bits() {
  static uint64_t state = 88172645463325252;
  state ^= state << 13, state ^= state >> 7, state ^= state << 17;
  return state;
}

// Approximately normal values with a variance of 1.
template <class T>
std::vector<T> random_values(int64_t count) {
  std::vector<T> values(count);
  for (T& value : values) {
    const uint64_t bits = random_bits();
    const int sum = int16_t(bits) + int16_t(bits >> 16) + int16_t(bits >> 32);
    value = narrow<T>(sum * 0x1.00001p-15f);
  }
  return values;
}

template <class T>
std::vector<T> nans(int64_t count) {
  std::vector<T> values(count);
  std::memset(values.data(), 0xff, count * sizeof(T));
  return values;
}

template <class T>
std::vector<T> slice(const std::vector<T>& values, int64_t start, int64_t count) {
  return {values.begin() + start, values.begin() + start + count};
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && !std::memcmp(a.data(), b.data(), a.size() * sizeof(T));
}

// Whether `actual` is within one rounding error of T, plus `slack`, of `expected`.
template <class T>
bool is_near(T actual, double expected, double slack) {
  const double value = widen(actual);
  if (value == expected) return true;
  if (std::abs(value - expected) <= kEpsilon<T> / 2 * std::abs(value) + slack) return true;
  std::fprintf(stderr, "got %.9g, expected %.9g, with a slack of %.3g\n", value, expected, slack);
  return false;
}
