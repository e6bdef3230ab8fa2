// The register tile at the core of every CPU matmul: linear layers, and attention's QK^T and PV.
//
// Each output is one accumulator, summed in the order of k whatever the tile's shape. That makes
// the matmuls batch-invariant.
#pragma once

#include "isa.h"

// One step of the inner loop covers kDepth values of k, which are adjacent in the right operand:
// [k / kDepth][column][kDepth].
template <class T>
constexpr int kDepth = std::is_same_v<T, bf16> ? 2 : 1;

// The element type of the left operand, which is row-major.
template <class T>
using Operand = std::conditional_t<kHasBf16Dot && std::is_same_v<T, bf16>, bf16, float>;

template <int Rows, int Vecs>
struct Tile {
  Vec sums[Rows][Vecs];

  template <class Visit>
  ALWAYS_INLINE void for_each(Visit visit) {
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int v = 0; v < Vecs; v++)
        visit(sums[r][v], r, v * kLanes);
  }

  // One step: sums[r][v] += a[r * row_stride] * column(v), which points at kLanes columns.
  template <class A, class Column>
  ALWAYS_INLINE void multiply(const A* a, int64_t row_stride, Column column) {
    using T = std::remove_cvref_t<decltype(*column(0))>;
    if constexpr (std::is_same_v<A, bf16>) {
      Bits b[Vecs];
      UNROLL for (int v = 0; v < Vecs; v++) b[v] = read<Bits>(column(v));
      UNROLL for (int r = 0; r < Rows; r++) {
        Bits pair = Bits{} + read<uint32_t>(a + r * row_stride);
        UNROLL for (int v = 0; v < Vecs; v++) sums[r][v] = dot_pairs(sums[r][v], pair, b[v]);
      }
    } else if constexpr (std::is_same_v<T, bf16>) {
      add_products(a, row_stride, [&](int v) { return (Vec)(read<Bits>(column(v)) << 16); });
      // Force a reload of the bf16 pairs: keeping them in registers would spill the accumulators.
      asm volatile("" ::: "memory");
      add_products(a + 1, row_stride,
                   [&](int v) { return (Vec)(read<Bits>(column(v)) & ~0xffffu); });
    } else {
      add_products(a, row_stride, [&](int v) { return load(column(v)); });
    }
  }

  template <class Load>
  ALWAYS_INLINE void add_products(const float* a, int64_t row_stride, Load load_column) {
    Vec b[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) b[v] = load_column(v);
    UNROLL for (int r = 0; r < Rows; r++) {
      Vec x = splat(a[r * row_stride]);
      UNROLL for (int v = 0; v < Vecs; v++) sums[r][v] = mul_add(x, b[v], sums[r][v]);
    }
  }
};

// Calls body.template operator()<count>(), for a count from 1 to Max.
template <int Max, class Body>
ALWAYS_INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body.template operator()<Max>();
}

// Converts a packed right operand to float32 [k][column]. `columns` is a multiple of kLanes.
template <class T>
void widen_matrix(float* to, const T* from, int64_t depth, int64_t columns) {
  for (int64_t k = 0; k < depth; k += kDepth<T>)
    for (int64_t c = 0, row = k * columns; c < columns; c += kLanes) {
      if constexpr (kDepth<T> == 2) {
        const Bits pairs = read<Bits>(from + row + 2 * c);
        store(to + row + c, (Vec)(pairs << 16));
        store(to + row + columns + c, (Vec)(pairs & ~0xffffu));
      } else {
        store(to + row + c, load(from + row + c));
      }
    }
}
