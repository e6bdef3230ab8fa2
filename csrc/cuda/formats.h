// The dtypes of queries and of the KV cache, and their conversions to and from float.
// NVRTC ships without cuda_fp16.h and similar headers, so nothing is included.
#pragma once

// Elements of a key or value per thread: one 16-byte load in a 16-bit dtype.
constexpr int kVector = 8;

#ifdef __CUDA_ARCH__  // the tests' CPU emulator defines its own versions
__device__ inline float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

__device__ inline unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

// exp2f that flushes denormal results to zero, as they are negligible in a softmax.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

// `from_top_bits` converts to float. It takes the number in a word's top bits, with zeros below.
struct Float32 {
  using Bits = unsigned;
  __device__ static float from_top_bits(unsigned top) { return __uint_as_float(top); }
  __device__ static Bits narrow(float x) { return __float_as_uint(x); }
};

struct Float16 {
  using Bits = unsigned short;
  __device__ static float from_top_bits(unsigned top) { return half_to_float(top >> 16); }
  __device__ static Bits narrow(float x) { return float_to_half(x); }
};

struct BFloat16 {
  using Bits = unsigned short;
  __device__ static float from_top_bits(unsigned top) { return __uint_as_float(top); }
  __device__ static Bits narrow(float x) {  // to nearest, ties to even
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

// Both fp8 formats are decoded from raw bytes, so the GPU needs no FP8 instructions.

struct Float8E5M2 {  // the upper half of a float16
  using Bits = unsigned char;
  __device__ static float from_top_bits(unsigned top) { return half_to_float(top >> 16); }
};

struct Float8E4M3 {
  using Bits = unsigned char;
  // Align the exponent with the low end of a float32's exponent, then correct the bias. This also
  // handles subnormals. The NaN bit pattern reads as 480.
  __device__ static float from_top_bits(unsigned top) {
    return __uint_as_float(static_cast<int>(top) >> 4 & 0x87F00000u) * 0x1p120f;
  }
};

template <class Format>
__device__ inline float to_float(typename Format::Bits bits) {
  return Format::from_top_bits(static_cast<unsigned>(bits) << (32 - 8 * sizeof(bits)));
}

// kVector numbers, aligned so that copying them is a vector load.
template <class Format>
struct alignas(sizeof(typename Format::Bits) == 1 ? 8 : 16) Vector {
  static constexpr int kBits = 8 * sizeof(typename Format::Bits), kPerWord = 32 / kBits;
  unsigned words[kVector / kPerWord];

  __device__ float operator[](int i) const {
    unsigned top = words[i / kPerWord] << (32 - kBits * (i % kPerWord + 1));
    return Format::from_top_bits(top & ~0u << (32 - kBits));
  }
};
