// One token of a layer, for decoding: no gradients, any widths, and a new state beside the old one.
#include "threads.h"

namespace {

// Below this many elements of state, starting a thread takes longer than the step.
constexpr int64_t PER_THREAD = 1 << 19;

// Calls work(head, scratch), where each thread has `scratch_size` elements of its own.
template <class Work>
void each_head(int64_t count, int64_t size, int64_t threads, int64_t scratch_size, Work work) {
  in_threads(std::clamp<int64_t>(count * size / PER_THREAD, 1, threads), [&](auto next) {
    Arena arena;
    Real* scratch = arena.take(scratch_size);
    for (int64_t head; (head = next()) < count;) work(head, scratch);
  });
}

// N adjacent values of type T, which is Vector or Real, from the element `first` of a row on.
template <class T, int N>
struct Columns {
  using Value = T;
  static constexpr int COUNT = N, WIDTH = N * sizeof(T) / sizeof(Real);
  int64_t first;

  INLINE T get(const Real* row, int n) const {
    T x;
    std::memcpy(&x, row + first + n * (WIDTH / N), sizeof x);
    return x;
  }

  INLINE void set(Real* row, int n, T x) const {
    if constexpr (std::is_same_v<T, Real>) row[first + n] = x;
    else at(row + first, n * LANES) = x;
  }
};

typedef Real Register __attribute__((vector_size(VECTOR_BYTES)));  // a template would drop Vector's attributes

#define EACH_OF(columns) UNROLLED for (int n = 0; n < columns.COUNT; ++n)

// Covers a row of `width` with calls of work(columns), each with as many as the registers hold.
template <int N = ACCUMULATORS / 2, class Work>
INLINE void each_columns(int64_t width, Work work, int64_t first = 0) {
  for (; first + N * LANES <= width; first += N * LANES) work(Columns<Register, N>{first});
  if constexpr (N > 1) each_columns<N / 2>(width, work, first);
  else
    for (; first < width; ++first) work(Columns<Real, 1>{first});
}

// out [width] = Σ_i factors[i] matrix[i], for matrix [rows][width]
void combine(const Real* factors, const Real* matrix, int64_t rows, int64_t width, Real* out) {
  each_columns(width, [=](auto columns) {
    typename decltype(columns)::Value sums[columns.COUNT] = {};
    for (int64_t i = 0; i < rows; ++i) EACH_OF(columns) sums[n] += factors[i] * columns.get(matrix + i * width, n);
    EACH_OF(columns) columns.set(out, n, sums[n]);
  });
}

// out [rows] = matrix x, for matrix [rows][width]
void project(const Real* matrix, const Real* x, int64_t rows, int64_t width, Real* out) {
  for (int64_t i = 0; i < rows; ++i) out[i] = dot(x, matrix + i * width, width);
}

INLINE Real sigmoid(Real x) { return 1 / (1 + std::exp(-x)); }
using ::sigmoid;

// out = f(x), for an f that takes both a Vector and a Real.
template <class Function>
INLINE void map(const Real* x, int64_t width, Real* out, Function f) {
  each_columns<1>(width, [=](auto columns) { columns.set(out, 0, f(columns.get(x, 0))); });
}

void silu(const Real* x, int64_t width, Real* out) {
  map(x, width, out, [](auto z) { return z * sigmoid(z); });
}

void normalize(const Real* x, const Real* weight, int64_t width, Real eps, Real* out) {
  const Real scale = 1 / std::sqrt(dot(x, x, width) / width + eps);
  for (int64_t i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

}  // namespace

// The parts of a layer.

struct Norm {
  int64_t rows, width;
  double eps;
  const Real *x, *weight;
  Real* y;
};

extern "C" void rms_norm(const Norm* c) {
  for (int64_t start = 0; start < c->rows * c->width; start += c->width)
    normalize(c->x + start, c->weight, c->width, c->eps, c->y + start);
}

struct Linear {
  int64_t outputs, width;
  const Real *x, *weight;
  Real* y;
};

extern "C" void linear(const Linear* c) { project(c->weight, c->x, c->outputs, c->width, c->y); }

struct Gates {
  int64_t batch, width, count;
  const Real* x;
  struct {
    int64_t outputs, is_log;
    const Real *weight, *bias;
    Real* y;
  } gates[];
};

// sigmoid(weight x + bias) for each gate, or its logarithm.
extern "C" void gates(const Gates* c) {
  for (auto* gate = c->gates; gate < c->gates + c->count; ++gate)
    for (int64_t row = 0; row < c->batch; ++row)
      for (int64_t i = 0; i < gate->outputs; ++i) {
        const Real z = dot(c->x + row * c->width, gate->weight + i * c->width, c->width) + gate->bias[i];
        gate->y[row * gate->outputs + i] =
            gate->is_log ? std::min<Real>(z, 0) - std::log1p(std::exp(-std::abs(z))) : sigmoid(z);
      }
}

struct Convolution {
  int64_t batch, earlier, channels;
  const Real *x, *past, *weight;  // [B, C], [B, earlier, C], [C, earlier + 1]
  Real *y, *next;
};

extern "C" void convolve(const Convolution* c) {
  const int64_t C = c->channels, earlier = c->earlier;
  std::fill_n(c->y, c->batch * C, 0);
  for (int64_t row = 0; row < c->batch; ++row)
    for (int64_t t = 0; t <= earlier; ++t) {
      const Real* token = t < earlier ? c->past + (row * earlier + t) * C : c->x + row * C;
      for (int64_t i = 0; i < C; ++i) c->y[row * C + i] += c->weight[i * (earlier + 1) + t] * token[i];
      if (t) std::copy_n(token, C, c->next + (row * earlier + t - 1) * C);
    }
}

struct Activation {
  int64_t batch, heads, keys, values;
  double eps;
  const Real* qkv;
  Real* parts[3];
};

extern "C" void activate(const Activation* c) {
  const Real* x = c->qkv;
  for (int64_t row = 0; row < c->batch; ++row)
    for (int64_t part = 0; part < 3; ++part) {
      const int64_t width = part < 2 ? c->keys : c->values;
      for (int64_t head = 0; head < c->heads; ++head, x += width) {
        Real* y = c->parts[part] + (row * c->heads + head) * width;
        silu(x, width, y);
        const Real scale = part < 2 ? 1 / std::sqrt(dot(y, y, width) + Real(c->eps)) : 1;
        for (int64_t i = 0; i < width; ++i) y[i] *= scale;
      }
    }
}

// A whole block, in one call on each side of its rule.

struct Block {
  int64_t batch, hidden, heads, keys, values, earlier, units;
  double norm_eps, head_eps, mlp_eps, unit_eps;
};

struct BeforeRule : Block {
  const Real *x, *past, *norm, *qkv_proj, *conv;
  Real *normed, *next, *q, *k, *v;
};

extern "C" void before_rule(const BeforeRule* c) {
  const int64_t channels = c->heads * (2 * c->keys + c->values);
  Arena arena;
  Real *qkv = arena.take(c->batch * channels), *mixed = arena.take(c->batch * channels);
  for (int64_t row = 0; row < c->batch; ++row) {
    Real* normed = c->normed + row * c->hidden;
    normalize(c->x + row * c->hidden, c->norm, c->hidden, c->norm_eps, normed);
    project(c->qkv_proj, normed, channels, c->hidden, qkv + row * channels);
  }
  const Convolution convolution{c->batch, c->earlier, channels, qkv, c->past, c->conv, mixed, c->next};
  convolve(&convolution);
  const Activation activation{c->batch, c->heads, c->keys, c->values, c->unit_eps, mixed, {c->q, c->k, c->v}};
  activate(&activation);
}

struct AfterRule : Block {
  const Real *x, *normed, *read, *head_norm, *read_gate_proj, *o_proj;
  const Real *mlp_norm, *gate_proj, *up_proj, *down_proj;
  Real* y;
};

extern "C" void after_rule(const AfterRule* c) {
  const int64_t hidden = c->hidden, width = c->heads * c->values;
  Arena arena;
  Real *gate = arena.take(std::max(width, c->units)), *gated = arena.take(std::max(width, c->units));
  Real* normed = arena.take(hidden);
  // y = residual + out_proj (gated * silu(gate_proj input))
  auto add_gated = [=](const Real* residual, const Real* input, const Real* gate_proj, const Real* out_proj,
                       int64_t count, Real* y) {
    project(gate_proj, input, count, hidden, gate);
    silu(gate, count, gate);
    for (int64_t i = 0; i < count; ++i) gated[i] *= gate[i];
    for (int64_t i = 0; i < hidden; ++i) y[i] = residual[i] + dot(gated, out_proj + i * count, count);
  };
  for (int64_t row = 0; row < c->batch; ++row) {
    Real* y = c->y + row * hidden;
    for (int64_t start = 0; start < width; start += c->values)
      normalize(c->read + row * width + start, c->head_norm, c->values, c->head_eps, gated + start);
    add_gated(c->x + row * hidden, c->normed + row * hidden, c->read_gate_proj, c->o_proj, width, y);
    normalize(y, c->mlp_norm, hidden, c->mlp_eps, normed);
    project(c->up_proj, normed, c->units, hidden, gated);
    add_gated(y, normed, c->gate_proj, c->down_proj, c->units, y);
  }
}

// The rules.

struct Matrix {
  int64_t batch, heads, keys, values, threads;
  int64_t earlier, decays, decays_error;  // the pairs before this token's; 1 or K decays for a head
  int64_t mask_rows;
  const bool* mask;               // [mask_rows, K] or null
  const Real *state, *q, *k, *v;  // [B, H, K, V], and [B, H, K or V]
  const Real *log_decay, *beta;   // [B, H, decays] or null; [B, H, 1 + earlier], newest first, or null
  const Real* p;                  // [B, H, K] or null
  Real *next, *y;
  const Real *past_k, *past_v;  // [B, earlier, H, K or V], oldest first
  Real *next_k, *next_v;
};

// S = a S + Σ beta k (v - Sᵀp)ᵀ and y = Sᵀq on the open rows; with `decays_error`, v - (a S)ᵀp.
extern "C" void matrix(const Matrix* arguments) {
  const Matrix c = *arguments;
  const int64_t K = c.keys, V = c.values, pairs = c.earlier + 1;
  each_head(c.batch * c.heads, K * V, c.threads, (1 + pairs) * V + (2 + pairs) * K, [=](int64_t head, Real* scratch) {
    const int64_t row = head / c.heads;
    const bool* open = c.mask ? c.mask + row % c.mask_rows * K : nullptr;
    const Real *state = c.state + head * K * V, *q = c.q + head * K;
    Real *recalled = scratch, *errors = recalled + V, *decay = errors + pairs * V, *p = decay + K, *keys = p + K;
    Real* next = c.next + head * K * V;

    for (int64_t i = 0; i < c.decays; ++i) decay[i] = c.log_decay ? std::exp(c.log_decay[head * c.decays + i]) : 1;
    if (c.decays < K) std::fill(decay + 1, decay + K, decay[0]);
    if (c.p) {
      for (int64_t i = 0; i < K; ++i) p[i] = (c.decays_error ? decay[i] : 1) * c.p[head * K + i];
      for (int64_t i = 0; open && i < K; ++i) p[i] = open[i] ? p[i] : 0;
      combine(p, state, K, V, recalled);
    }
    for (int64_t j = 0; j < pairs; ++j) {
      const int64_t place = (row * c.earlier + j) * c.heads + head % c.heads;
      const Real* k = j < c.earlier ? c.past_k + place * K : c.k + head * K;
      const Real* v = j < c.earlier ? c.past_v + place * V : c.v + head * V;
      const Real beta = c.beta ? c.beta[head * pairs + c.earlier - j] : 1;
      std::copy_n(k, K, keys + j * K);
      for (int64_t i = 0; i < V; ++i) errors[j * V + i] = beta * (v[i] - recalled[i]);
      if (j) std::copy_n(k, K, c.next_k + (place - c.heads) * K), std::copy_n(v, V, c.next_v + (place - c.heads) * V);
    }
    each_columns(V, [=](auto columns) {
      typename decltype(columns)::Value y[columns.COUNT] = {}, x[columns.COUNT];
      for (int64_t i = K - 1; i >= 0; --i) {  // the rows that were read last are still in the cache
        EACH_OF(columns) x[n] = columns.get(state + i * V, n);
        if (!open || open[i]) {
          EACH_OF(columns) x[n] *= decay[i];
          for (int64_t j = 0; j < pairs; ++j) EACH_OF(columns) x[n] += keys[j * K + i] * columns.get(errors + j * V, n);
          EACH_OF(columns) y[n] += q[i] * x[n];
        }
        EACH_OF(columns) columns.set(next + i * V, n, x[n]);
      }
      EACH_OF(columns) columns.set(c.y + head * V, n, y[n]);
    });
  });
}

struct Titans {
  int64_t batch, heads, dim, units, threads, chunk;
  double scale, floor, error_weight, max_rate, max_momentum;
  int64_t mask_rows;
  const bool* mask;                              // [mask_rows, D] or null
  const Real *w1, *weights, *velocity, *anchor;  // [H, K, D], and three of [B, H, 2, K, D]
  const int64_t* offset;                         // [B]
  const Real *q, *k, *v, *rate, *momentum, *log_decay;
  Real *y, *next_weights, *next_velocity;
  int64_t* next_offset;
};

// `Titans.step`, whose file has the equations. The caller moves the anchor.
extern "C" void titans(const Titans* arguments) {
  const Titans c = *arguments;
  const int64_t K = c.dim, D = c.units, size = 2 * K * D;
  const Real scale = c.scale;
  for (int64_t row = 0; row < c.batch; ++row) c.next_offset[row] = (c.offset[row] % c.chunk + 1 + c.chunk) % c.chunk;
  each_head(c.batch * c.heads, 3 * size, c.threads, 7 * D + K, [=](int64_t head, Real* scratch) {
    const int64_t row = head / c.heads;
    const Real *q = c.q + head * K, *k = c.k + head * K, *v = c.v + head * K;
    const Real *a1 = c.anchor + head * size, *a2 = a1 + K * D, *w1 = c.w1 + head % c.heads * K * D;
    Real *open = scratch, *active = open + D, *slope = active + D, *gate = slope + D;
    Real *delta = gate + D, *hidden = delta + D, *zeros = hidden + D, *error = zeros + D;

    combine(k, a1, K, D, hidden);
    map(hidden, D, gate, [](auto z) { return sigmoid(z); });
    for (int64_t d = 0; d < D; ++d) open[d] = !c.mask || c.mask[row % c.mask_rows * D + d];
    for (int64_t d = 0; d < D; ++d) active[d] = open[d] * scale * hidden[d] * gate[d];
    for (int64_t d = 0; d < D; ++d) slope[d] = open[d] * scale * gate[d] * (1 + hidden[d] * (1 - gate[d]));
    for (int64_t i = 0; i < K; ++i) error[i] = k[i] + dot(active, a2 + i * D, D) - v[i];

    Real* steepness = gate;  // h'[d]² |w2[d]|²
    each_columns(D, [=](auto columns) {
      typename decltype(columns)::Value sums[columns.COUNT] = {};
      for (int64_t i = 0; i < K; ++i) EACH_OF(columns) sums[n] += columns.get(a2 + i * D, n) * columns.get(a2 + i * D, n);
      EACH_OF(columns) columns.set(steepness, n, sums[n] * columns.get(slope, n));
    });
    const Real bound = c.floor + dot(active, active, D) + dot(slope, steepness, D) + c.error_weight * dot(error, error, K);
    for (int64_t i = 0; i < K; ++i) error[i] /= bound;
    combine(error, a2, K, D, delta);
    for (int64_t d = 0; d < D; ++d) delta[d] *= slope[d];

    const Real momentum = Real(c.max_momentum) * c.momentum[head], decay = std::exp(c.log_decay[head]);
    const Real rate = (1 - momentum) * Real(c.max_rate) * c.rate[head];
    Real* const weights = c.next_weights + head * size;
    for (int64_t i = 0; i < 2 * K; ++i) {
      const int64_t start = head * size + i * D;
      const Real *initial = i < K ? w1 + i * D : zeros, *across = i < K ? delta : active;
      const Real factor = rate * (i < K ? k[i] : error[i - K]);
      each_columns<1>(D, [=](auto unit) {
        const auto w = unit.get(c.weights + start, 0), z = unit.get(c.velocity + start, 0), w0 = unit.get(initial, 0);
        const auto moving = momentum * z - factor * unit.get(across, 0);
        const auto is_open = unit.get(open, 0) > 0;
        unit.set(c.next_velocity + start, 0, is_open ? moving : z);
        unit.set(weights + i * D, 0, is_open ? w0 + decay * (w - w0) + moving : w);
      });
    }

    combine(q, weights, K, D, hidden);
    silu(hidden, D, hidden);
    for (int64_t d = 0; d < D; ++d) hidden[d] *= open[d] * scale;
    for (int64_t i = 0; i < K; ++i) c.y[head * K + i] = q[i] + dot(hidden, weights + (K + i) * D, D);
  });
}
