// Small matrices for a CPU's vector units. REAL is set when a kernel is compiled.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>
#ifdef __linux__
#include <sys/mman.h>
#endif

using Real = REAL;
#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, ACCUMULATORS = 16;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32, ACCUMULATORS = 8;
#else
constexpr int VECTOR_BYTES = 16, ACCUMULATORS = 8;
#endif
constexpr int LANES = VECTOR_BYTES / sizeof(Real);
typedef Real Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(Real)), may_alias));

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
// Every vector of a matrix with rows of `width`: `row`, `column`, and the flat index `i`.
#define EACH(rows, width)                \
  for (int row = 0; row < (rows); ++row) \
    for (int column = 0, i = row * (width); column < (width); column += LANES, i += LANES)

INLINE Vector& at(Real* x, int i) { return *reinterpret_cast<Vector*>(x + i); }
INLINE const Vector& at(const Real* x, int i) { return *reinterpret_cast<const Vector*>(x + i); }

constexpr int64_t ceiling(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

// The lanes of a and b in turn, from the lane FROM on.
template <int FROM, size_t... LANE>
INLINE Vector zip(Vector a, Vector b, std::index_sequence<LANE...>) {
  return Vector{(LANE % 2 ? b : a)[FROM + LANE / 2]...};
}

template <int FROM>
INLINE Vector zip(Vector a, Vector b) { return zip<FROM>(a, b, std::make_index_sequence<LANES>()); }

INLINE Real total(Vector x) {
  UNROLLED for (int width = LANES; width > 1; width /= 2) x = zip<0>(x, x) + zip<LANES / 2>(x, x);
  return x[0];
}

// Several sums at once hide an addition's latency.
INLINE Real dot(const Real* a, const Real* b, int64_t count) {
  Vector sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * LANES <= count; i += 4 * LANES)
    UNROLLED for (int n = 0; n < 4; ++n) sums[n] += at(a + i, n * LANES) * at(b + i, n * LANES);
  for (; i + LANES <= count; i += LANES) sums[0] += at(a + i, 0) * at(b + i, 0);
  Real sum = total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

INLINE Vector sigmoid(Vector x) {
  if constexpr (sizeof(Real) == 4) {
    // exp(-x) = 2^n exp(r) with |r| <= ln(2) / 2, where six terms reach float's precision.
    typedef int32_t Bits __attribute__((vector_size(VECTOR_BYTES)));
    const Vector zero = {}, limit = zero + 60, rounder = zero + 12582912;
    Vector z = -x;
    z = z > limit ? limit : z;
    z = z < -limit ? -limit : z;
    const Vector shifted = z * Real(1.44269504089) + rounder, n = shifted - rounder;
    const Vector r = z - n * Real(0.693359375) + n * Real(2.12194440e-4);
    Vector series = r * Real(1. / 720) + Real(1. / 120);
    for (Real term : {1. / 24, 1. / 6, 0.5, 1., 1.}) series = series * r + term;
    return 1 / (1 + series * (Vector)(((Bits)shifted - (Bits)rounder + 127) << 23));
  }
  for (int lane = 0; lane < LANES; ++lane) x[lane] = 1 / (1 + std::exp(-x[lane]));
  return x;
}

// GCC, tuning for AMD, would load a vector again for each product, and become load-bound.
INLINE Vector in_register(Vector x) {
#ifdef __AVX__
  asm("" : "+v"(x));
#endif
  return x;
}

// use(row, column, i, Σ_r a[row DOWN + r ALONG] b[r N + column]), for rows in multiples of 16.
template <int N, int DOWN, int ALONG, class Use>
INLINE void product(int rows, int inner, const Real* a, const Real* b, Use use) {
  constexpr int COUNT = N / LANES;
  constexpr int WIDE = COUNT % 4 == 0 && ACCUMULATORS > 8 ? 4 : COUNT % 2 == 0 ? 2 : 1;
  constexpr int TALL = ACCUMULATORS / WIDE;
  for (int top = 0; top < rows; top += TALL)
    for (int left = 0; left < N; left += WIDE * LANES) {
      Vector sums[TALL][WIDE] = {};
      _Pragma("GCC unroll 4") for (int r = 0; r < inner; ++r) {
        Vector row[WIDE];
        UNROLLED for (int x = 0; x < WIDE; ++x) row[x] = in_register(at(b, r * N + left + x * LANES));
        const Real* factors = a + top * DOWN + r * ALONG;
        asm("" : "+r"(factors));  // or GCC keeps a pointer per row, and runs out of registers
        UNROLLED for (int y = 0; y < TALL; ++y) {
          const Real factor = factors[y * DOWN];
          UNROLLED for (int x = 0; x < WIDE; ++x) sums[y][x] += factor * row[x];
        }
      }
      UNROLLED for (int y = 0; y < TALL; ++y) {
        UNROLLED for (int x = 0; x < WIDE; ++x) {
          const int row = top + y, column = left + x * LANES;
          use(row, column, row * N + column, sums[y][x]);
        }
      }
    }
}

// out [rows][N] (+)= a [rows][R] b [R][N]
template <int R, int N, bool ADD = false>
__attribute__((noinline)) void times(int rows, const Real* a, const Real* b, Real* out) {
  product<N, R, 1>(rows, R, a, b, [=](int, int, int i, Vector x) { at(out, i) = ADD ? at(out, i) + x : x; });
}

// out [M][N] (+)= aᵀ b, for a [inner][M] and b [inner][N]
template <int M, int N, bool ADD = false>
__attribute__((noinline)) void across(int inner, const Real* a, const Real* b, Real* out) {
  product<N, 1, M>(M, inner, a, b, [=](int, int, int i, Vector x) { at(out, i) = ADD ? at(out, i) + x : x; });
}

// out [N][M] = the transpose of x [M][N]; `from` and `to` are the row strides.
template <int M, int N>
__attribute__((noinline)) void transpose(const Real* x, Real* out, int64_t from = N, int64_t to = M) {
  for (int top = 0; top < M; top += LANES)
    for (int left = 0; left < N; left += LANES) {
      Vector rows[LANES], zipped[LANES];
      UNROLLED for (int n = 0; n < LANES; ++n) rows[n] = at(x + (top + n) * from, left);
      UNROLLED for (int width = LANES; width > 1; width /= 2) {
        UNROLLED for (int n = 0; n < LANES / 2; ++n) {
          zipped[2 * n] = zip<0>(rows[n], rows[n + LANES / 2]);
          zipped[2 * n + 1] = zip<LANES / 2>(rows[n], rows[n + LANES / 2]);
        }
        UNROLLED for (int n = 0; n < LANES; ++n) rows[n] = zipped[n];
      }
      UNROLLED for (int n = 0; n < LANES; ++n) at(out + (left + n) * to, top) = rows[n];
    }
}

// For fresh memory that is about to be filled: 4 KB page faults would take as long as the kernel.
inline void prefer_huge_pages(Real* x, int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t HUGE_PAGE = 1 << 21;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(x) + HUGE_PAGE - 1) & -HUGE_PAGE;
  const uintptr_t end = reinterpret_cast<uintptr_t>(x + count) & -HUGE_PAGE;
  if (x && begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Hands out zeroed, aligned scratch memory.
class Arena {
  std::vector<std::vector<Real>> blocks;

 public:
  Real* take(int64_t count) {
    const auto start = reinterpret_cast<uintptr_t>(blocks.emplace_back(count + 64).data());
    return reinterpret_cast<Real*>((start + 63) & ~uintptr_t(63));
  }
};
