// Runs one launch of a CUDA kernel on the CPU: a block at a time, a real thread per CUDA thread.
// KERNEL_SOURCE names the .cu file. The launch comes on stdin, and its memory goes to stdout.
// Only C headers, which compile several times faster.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

struct Index {
  unsigned x, y, z;
};
thread_local Index threadIdx, blockIdx;

constexpr int kWarpSize = 32, kMaxThreads = 1024;
pthread_barrier_t block_barrier, warp_barriers[kMaxThreads / kWarpSize], between_blocks;

void __syncthreads() { pthread_barrier_wait(&block_barrier); }

// Two sets of slots in turn, so that one barrier per shuffle is enough.
float __shfl_xor_sync(unsigned mask, float x, int lane_mask) {
  static float slots[2][kMaxThreads];
  thread_local int turn = 0;
  if (mask != ~0u || lane_mask >= kWarpSize) abort();
  turn ^= 1;
  slots[turn][threadIdx.x] = x;
  pthread_barrier_wait(&warp_barriers[threadIdx.x / kWarpSize]);
  return slots[turn][threadIdx.x ^ lane_mask];
}

int min(int a, int b) { return a < b ? a : b; }
int max(int a, int b) { return a > b ? a : b; }
float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

// What formats.h does in PTX.
float half_to_float(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
unsigned short float_to_half(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
float fast_exp2(float x) { return exp2f(x); }

#include KERNEL_SOURCE

void (*const kernels[])(Arguments) = {KERNEL_NAMES};
struct {
  long kernel, grid[3], threads, argument_bytes, num_buffers;
} launch;
Arguments arguments;

void* run_thread(void* index) {
  threadIdx.x = reinterpret_cast<size_t>(index);
  for (blockIdx.z = 0; blockIdx.z < launch.grid[2]; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < launch.grid[1]; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < launch.grid[0]; ++blockIdx.x) {
        kernels[launch.kernel](arguments);
        pthread_barrier_wait(&between_blocks);  // the next block takes over the shared memory
      }
  return nullptr;
}

void receive(void* place, size_t size) {
  if (fread(place, 1, size, stdin) != size) abort();
}

int main() {
  receive(&launch, sizeof launch);
  if (launch.argument_bytes != sizeof arguments) {
    fprintf(stderr, "got %ld bytes of arguments for %zu\n", launch.argument_bytes,
            sizeof arguments);
    return 1;
  }
  receive(&arguments, sizeof arguments);
  // Each tensor gets an allocation of its exact size, so that the sanitizer knows its bounds.
  struct {
    long field_offset, size;
  } buffers[sizeof arguments / 8];
  void* memory[sizeof arguments / 8];
  for (long i = 0; i < launch.num_buffers; ++i) {
    receive(&buffers[i], sizeof buffers[i]);
    receive(memory[i] = malloc(buffers[i].size), buffers[i].size);
    memcpy(reinterpret_cast<char*>(&arguments) + buffers[i].field_offset, &memory[i], 8);
  }

  pthread_barrier_init(&block_barrier, nullptr, launch.threads);
  pthread_barrier_init(&between_blocks, nullptr, launch.threads);
  for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, kWarpSize);
  pthread_t threads[kMaxThreads];
  for (long t = 0; t < launch.threads; ++t)
    if (pthread_create(&threads[t], nullptr, run_thread, reinterpret_cast<void*>(t))) abort();
  for (long t = 0; t < launch.threads; ++t) pthread_join(threads[t], nullptr);

  for (long i = 0; i < launch.num_buffers; ++i) {
    fwrite(memory[i], 1, buffers[i].size, stdout);
    free(memory[i]);
  }
}
