// One token of a layer, for decoding: no gradients, any widths, and a new state beside the old one.
#include "tiles.h"

namespace {

// Below this many elements of state, starting a thread takes longer than the step.
constexpr int64_t PER_THREAD = 1 << 19;

template <class Work>
void each_head(int64_t count, int64_t size, int64_t threads, Work work) {
  in_threads(std::clamp<int64_t>(count * size / PER_THREAD, 1, threads), [&](auto next) {
    for (int64_t head; (head = next()) < count;) work(head);
  });
}

INLINE Real dot(const Real* a, const Real* b, int64_t count) {
  Vector sums = {};
  int64_t i = 0;
  for (; i + LANES <= count; i += LANES) sums += at(a, i) * at(b, i);
  Real sum = total(sums);
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

INLINE void add(Real* __restrict out, Real factor, const Real* __restrict x, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] += factor * x[i];
}

INLINE Real logistic(Real x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

struct Norm {
  int64_t rows, width;
  const double* eps;
  const Real *x, *weight;
  Real* y;
};

extern "C" void rms_norm(const Norm* c) {
  for (int64_t start = 0; start < c->rows * c->width; start += c->width) {
    const Real* x = c->x + start;
    const Real scale = 1 / std::sqrt(dot(x, x, c->width) / c->width + Real(*c->eps));
    for (int64_t i = 0; i < c->width; ++i) c->y[start + i] = x[i] * scale * c->weight[i];
  }
}

struct Linear {
  int64_t outputs, width;
  const Real *x, *weight;
  Real* y;
};

extern "C" void linear(const Linear* c) {
  for (int64_t i = 0; i < c->outputs; ++i) c->y[i] = dot(c->x, c->weight + i * c->width, c->width);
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
  const double* eps;
  const Real* qkv;
  Real* parts[3];
};

extern "C" void activate(const Activation* c) {
  const Real* x = c->qkv;
  for (int64_t row = 0; row < c->batch; ++row)
    for (int64_t part = 0; part < 3; ++part)
      for (int64_t head = 0; head < c->heads; ++head) {
        const int64_t width = part < 2 ? c->keys : c->values;
        Real* y = c->parts[part] + (row * c->heads + head) * width;
        for (int64_t i = 0; i < width; ++i, ++x) y[i] = *x * logistic(*x);
        const Real scale = part < 2 ? 1 / std::sqrt(dot(y, y, width) + Real(*c->eps)) : 1;
        for (int64_t i = 0; i < width; ++i) y[i] *= scale;
      }
}

struct Matrix {
  int64_t batch, heads, keys, values, pairs, threads, mask_rows, decays_error;
  const bool* mask;              // [mask_rows, K] or null
  const Real *state, *q;         // [B, H, K, V], [B, H, K]
  const Real *k, *v;             // [B, pairs, H, K or V], oldest first
  const Real *log_decay, *beta;  // [B, H] or null; [B, H, pairs], newest first, or null
  const Real* p;                 // [B, H, K] or null
  Real *next, *y;
};

// S = a S + Σ beta k (v - Sᵀp)ᵀ and y = Sᵀq on the open rows; with `decays_error`, v - a Sᵀp.
extern "C" void matrix(const Matrix* arguments) {
  const Matrix& c = *arguments;
  const int64_t K = c.keys, V = c.values;
  each_head(c.batch * c.heads, K * V, c.threads, [&](int64_t head) {
    const int64_t row = head / c.heads;
    const bool* open = c.mask ? c.mask + row % c.mask_rows * K : nullptr;
    const Real *state = c.state + head * K * V, decay = c.log_decay ? std::exp(c.log_decay[head]) : 1;
    Real *next = c.next + head * K * V, *y = c.y + head * V;
    auto pair = [&](int64_t j) { return (row * c.pairs + j) * c.heads + head % c.heads; };

    std::vector<Real> recalled(V), errors(c.pairs * V);
    for (int64_t i = 0; c.p && i < K; ++i)
      if (!open || open[i]) add(recalled.data(), c.p[head * K + i], state + i * V, V);
    for (int64_t j = 0; j < c.pairs; ++j) {
      const Real beta = c.beta ? c.beta[(head + 1) * c.pairs - 1 - j] : 1;
      for (int64_t i = 0; i < V; ++i)
        errors[j * V + i] = beta * (c.v[pair(j) * V + i] - (c.decays_error ? decay : 1) * recalled[i]);
    }
    std::fill_n(y, V, 0);
    for (int64_t i = 0; i < K; ++i, state += V, next += V) {
      const bool is_open = !open || open[i];
      for (int64_t x = 0; x < V; ++x) next[x] = (is_open ? decay : 1) * state[x];
      if (!is_open) continue;
      for (int64_t j = 0; j < c.pairs; ++j) add(next, c.k[pair(j) * K + i], &errors[j * V], V);
      add(y, c.q[head * K + i], next, V);
    }
  });
}

struct Titans {
  int64_t batch, heads, dim, units, threads, mask_rows;
  const double* constants;  // the units' scale, FLOOR, ERROR_WEIGHT, the largest rate and momentum
  const bool* mask;         // [mask_rows, D] or null
  const Real *w1, *weights, *velocity, *anchor;  // [H, K, D], and three of [B, H, 2, K, D]
  const Real *q, *k, *v, *rate, *momentum, *log_decay;
  Real *y, *next_weights, *next_velocity;
};

// `Titans.step`, whose file has the equations. The caller moves the anchor.
extern "C" void titans(const Titans* arguments) {
  const Titans& c = *arguments;
  const int64_t K = c.dim, D = c.units, size = 2 * K * D;
  const Real scale = c.constants[0], floor = c.constants[1], error_weight = c.constants[2];
  each_head(c.batch * c.heads, 3 * size, c.threads, [&](int64_t head) {
    const int64_t row = head / c.heads;
    const Real *q = c.q + head * K, *k = c.k + head * K, *v = c.v + head * K;
    const Real *a1 = c.anchor + head * size, *a2 = a1 + K * D, *w1 = c.w1 + head % c.heads * K * D;
    std::vector<Real> scratch(7 * D + K);
    Real *open = scratch.data(), *active = open + D, *slope = active + D, *lengths = slope + D;
    Real *delta = lengths + D, *hidden = delta + D, *zeros = hidden + D, *error = zeros + D;

    for (int64_t i = 0; i < K; ++i) {
      add(active, k[i], a1 + i * D, D);
      for (int64_t d = 0; d < D; ++d) lengths[d] += a2[i * D + d] * a2[i * D + d];
    }
    Real bound = floor;
    for (int64_t d = 0; d < D; ++d) {
      open[d] = !c.mask || c.mask[row % c.mask_rows * D + d];
      const Real x = active[d], gate = logistic(x);
      active[d] = open[d] * scale * x * gate;
      slope[d] = open[d] * scale * gate * (1 + x * (1 - gate));
      bound += active[d] * active[d] + slope[d] * slope[d] * lengths[d];
    }
    for (int64_t i = 0; i < K; ++i) error[i] = k[i] + dot(active, a2 + i * D, D) - v[i];
    bound += error_weight * dot(error, error, K);
    for (int64_t i = 0; i < K; ++i) add(delta, error[i] /= bound, a2 + i * D, D);
    for (int64_t d = 0; d < D; ++d) delta[d] *= slope[d];

    const Real momentum = Real(c.constants[4]) * c.momentum[head], decay = std::exp(c.log_decay[head]);
    const Real rate = (1 - momentum) * Real(c.constants[3]) * c.rate[head];
    Real* const weights = c.next_weights + head * size;
    for (int64_t i = 0; i < 2 * K; ++i) {
      const int64_t start = head * size + i * D;
      const Real *w = c.weights + start, *z = c.velocity + start;
      const Real *initial = i < K ? w1 + i * D : zeros, *across = i < K ? delta : active;
      const Real factor = rate * (i < K ? k[i] : error[i - K]);
      Real *__restrict next_w = weights + i * D, *__restrict next_z = c.next_velocity + start;
      // A locked unit has factors that leave it exactly as it is, so the loop has no branch.
      _Pragma("GCC ivdep") for (int64_t d = 0; d < D; ++d) {
        const Real moving = momentum * z[d] - factor * across[d], locked = 1 - open[d];
        next_z[d] = open[d] * moving + locked * z[d];
        next_w[d] = open[d] * (initial[d] + decay * (w[d] - initial[d]) + moving) + locked * w[d];
      }
    }

    for (int64_t i = 0; i < K; ++i) add(hidden, q[i], weights + i * D, D);
    for (int64_t d = 0; d < D; ++d) hidden[d] *= open[d] * scale * logistic(hidden[d]);
    for (int64_t i = 0; i < K; ++i) c.y[head * K + i] = q[i] + dot(hidden, weights + (K + i) * D, D);
  });
}
