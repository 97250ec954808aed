// Titans on a CPU, a head per thread, so that its state stays in the cache.
// proteus/ops/titans/layout.py has the equations and the layouts. K and C are set when compiling.
//
// Activations are [unit or coordinate][token], so a vector runs over a chunk's tokens, and the
// loops skip the rows of locked units.
#include "tiles.h"

struct Call {
  int64_t sequences, heads, chunks, span, units, true_width, threads;
  const Real *q, *k, *v, *shares;
  const int64_t* openings;
  Real *state, *saved, *read;
  Real *d_q, *d_k, *d_v, *d_shares;  // going backward, `state` and `read` hold their gradients
};

constexpr Real NORM_EPS = 0.01;
constexpr int STEPS = C * C, CARRIED = 2 * C * C, TO_WEIGHTS = CARRIED + C;
constexpr int TO_VELOCITY = TO_WEIGHTS + C, COAST = TO_VELOCITY + C, SHARES = COAST + C;

INLINE Vector slope(Vector x, Vector gate) { return gate * (1 + x * (1 - gate)); }

// The intermediates of a chunk's inner gradient.
struct Written {
  Real *k, *k_rows, *hidden, *gate, *active, *delta_active, *delta_hidden;
  Real *normed, *error, *delta_y, *delta_y_rows, *scale, *along;

  Written(Arena& arena, int units) {
    for (Real** x : {&hidden, &gate, &active, &delta_active, &delta_hidden}) *x = arena.take(units * C);
    for (Real** x : {&k, &k_rows, &normed, &error, &delta_y, &delta_y_rows}) *x = arena.take(K * C);
    scale = arena.take(C), along = arena.take(C);
  }
};

class Head {
  const Call& call;
  const int D, layer;  // the state is w1, z1, w2, z2, each [D][K]
  const int64_t token_stride;
  Arena arena;
  Real *mask_of, *ones, *q, *q_rows, *q_weights, *q_velocity, *q_hidden, *q_gate, *q_active;
  Real *by_weights, *by_velocity, *wide[4], *tall[6], *qk, *scores, *overlap, *square[3];
  // Of the current chunk.
  int open = 0;
  int64_t first_token = 0;
  const Real* shares = nullptr;
  std::vector<int> opens_at;  // the token at which each unit opens; C for a locked one

 public:
  explicit Head(const Call& call)
      : call(call), D(call.units), layer(D * K), token_stride(call.heads * K), opens_at(D) {
    for (Real** x : {&q_weights, &q_velocity, &q_hidden, &q_gate, &q_active, &by_weights, &by_velocity})
      *x = arena.take(D * C);
    for (Real*& x : wide) x = arena.take(D * C);
    for (Real*& x : tall) x = arena.take(K * C);
    for (Real** x : {&qk, &scores, &overlap, square, square + 1, square + 2}) *x = arena.take(C * C);
    q = arena.take(K * C), q_rows = arena.take(K * C), mask_of = arena.take((C + 1) * C);
    for (int opening = 0; opening < C; ++opening) std::fill_n(mask_of + opening * (C + 1), C - opening, 1);
    ones = mask_of;
  }

  template <class Next>
  void forward(Next next) {
    Written written(arena, D);
    for (int64_t sequence; (sequence = next()) < call.sequences;) {
      Real* state = call.state + sequence * 4 * layer;
      for (int chunk = 0; chunk < call.chunks; ++chunk) {
        if (call.saved && chunk % call.span == 0) std::copy_n(state, 4 * layer, saved(sequence, chunk));
        enter(sequence, chunk);
        gradient_step(state, written);
        query(state, written);
        read(state, written);
        update(state, state, written);
      }
    }
  }

  template <class Next>
  void backward(Next next) {
    std::vector<Written> written;
    std::vector<Real*> states;
    for (int n = 0; n < call.span; ++n) written.emplace_back(arena, D), states.push_back(arena.take(4 * layer));
    for (int64_t sequence; (sequence = next()) < call.sequences;)
      for (int first = (call.chunks - 1) / call.span * call.span; first >= 0; first -= call.span) {
        const int count = std::min(call.span, call.chunks - first);
        Real* const start = states[0] = saved(sequence, first);
        for (int n = 0; n < count; ++n) {
          const int before = n ? open : D;
          enter(sequence, first + n);
          for (int part = 0; part < 4 && open > before; ++part)  // units that have just opened
            std::copy_n(start + part * layer + before * K, (open - before) * K, states[n] + part * layer + before * K);
          gradient_step(states[n], written[n]);
          if (n + 1 < count) update(states[n], states[n + 1], written[n]);
        }
        for (int n = count - 1; n >= 0; --n) {
          enter(sequence, first + n);
          query(states[n], written[n]);
          differentiate(states[n], call.state + sequence * 4 * layer, written[n]);
        }
      }
  }

 private:
  Real* saved(int64_t sequence, int chunk) {
    const int64_t spans = (call.chunks + call.span - 1) / call.span;
    return call.saved + (sequence * spans + chunk / call.span) * 4 * layer;
  }

  void enter(int64_t sequence, int chunk) {
    const int64_t batch = sequence / call.heads, *openings = call.openings + batch * D;
    first_token = (batch * call.chunks + chunk) * C * token_stride + sequence % call.heads * K;
    shares = call.shares + (sequence * call.chunks + chunk) * SHARES;
    open = 0;
    for (int unit = 0; unit < D; ++unit) {
      opens_at[unit] = std::clamp<int64_t>(openings[unit] - chunk * C, 0, C);
      if (opens_at[unit] < C) open = unit / 16 * 16 + 16;
    }
  }

  Vector mask(int unit, int column) { return at(mask_of, opens_at[unit] * C + column); }
  const Real* kept(int unit) { return opens_at[unit] < C ? shares + opens_at[unit] * C : ones; }

  void load(const Real* tokens, Real* rows, Real* columns) {
    for (int t = 0; t < C; ++t) std::copy_n(tokens + first_token + t * token_stride, K, rows + t * K);
    transpose<C, K>(rows, columns);
  }

  void store(const Real* columns, Real* tokens) { transpose<K, C>(columns, tokens + first_token, C, token_stride); }

  Vector mean(const Real* a, const Real* b, int column) {
    Vector sum = {};
    for (int i = column; i < K * C; i += C) sum += at(a, i) * at(b, i);
    return sum / Real(call.true_width);
  }

  void gradient_step(const Real* state, Written& w) {
    const Real *w1 = state, *w2 = state + 2 * layer;
    load(call.k, w.k_rows, w.k);
    load(call.v, tall[0], w.error);
    times<K, C>(open, w1, w.k, w.hidden);
    EACH(open, C) {
      at(w.gate, i) = sigmoid(at(w.hidden, i));
      at(w.active, i) = mask(row, column) * at(w.hidden, i) * at(w.gate, i);
    }
    across<K, C>(open, w2, w.active, w.normed);
    EACH(1, C) at(w.scale, i) = mean(w.normed, w.normed, i) + NORM_EPS;
    for (int t = 0; t < C; ++t) w.scale[t] = 1 / std::sqrt(w.scale[t]);
    EACH(K, C) at(w.error, i) = at(w.k, i) + (at(w.normed, i) *= at(w.scale, column)) - at(w.error, i);
    EACH(1, C) at(w.along, i) = mean(w.error, w.normed, i);
    EACH(K, C) at(w.delta_y, i) = at(w.scale, column) * (at(w.error, i) - at(w.normed, i) * at(w.along, column));
    transpose<K, C>(w.delta_y, w.delta_y_rows);
    times<K, C>(open, w2, w.delta_y, w.delta_active);
    EACH(open, C)
    at(w.delta_hidden, i) = mask(row, column) * slope(at(w.hidden, i), at(w.gate, i)) * at(w.delta_active, i);
  }

  // The queries' first layer, and its products with the chunk's own gradients.
  void query(const Real* state, const Written& w) {
    load(call.q, q_rows, q);
    across<C, C>(K, w.k, q, qk);
    EACH(C, C) at(scores, i) = at(shares, STEPS + i) * at(qk, i);
    times<K, C>(open, state, q, q_weights);
    times<K, C>(open, state + layer, q, q_velocity);
    times<C, C>(open, w.delta_hidden, scores, q_hidden);
    EACH(open, C) {
      const Vector keep = at(kept(row), column), carry = at(shares, CARRIED + column);
      const Vector x = at(q_hidden, i) += keep * at(q_weights, i) + carry * at(q_velocity, i);
      const Vector active = at(q_active, i) = mask(row, column) * x * (at(q_gate, i) = sigmoid(x));
      at(by_weights, i) = active * keep, at(by_velocity, i) = active * carry;
    }
    across<C, C>(open, w.active, q_active, overlap);
  }

  void read(const Real* state, const Written& w) {
    EACH(C, C) at(square[0], i) = at(shares, STEPS + i) * at(overlap, i);
    times<C, C>(K, w.delta_y, square[0], tall[0]);
    across<K, C, true>(open, state + 2 * layer, by_weights, tall[0]);
    across<K, C, true>(open, state + 3 * layer, by_velocity, tall[0]);
    store(tall[0], call.read);
  }

  void update(const Real* state, Real* next, const Written& w) {
    update_layer(state, next, w.delta_hidden, w.k_rows);
    update_layer(state + 2 * layer, next + 2 * layer, w.active, w.delta_y_rows);
  }

  // A locked unit has no velocity and no gradient, and keeps all of its weights.
  void update_layer(const Real* weights, Real* next, const Real* by_unit, const Real* by_coordinate) {
    const Real *velocity = weights + layer, carry = shares[CARRIED + C - 1], coast = shares[COAST];
    Real* next_velocity = next + layer;
    EACH(C, K) {
      at(tall[0], i) = shares[TO_WEIGHTS + row] * at(by_coordinate, i);
      at(tall[1], i) = shares[TO_VELOCITY + row] * at(by_coordinate, i);
    }
    for (int top = 0; top < open; top += 16) {
      const int skip = top * K;
      Real keep[16];
      for (int row = 0; row < 16; ++row) keep[row] = kept(top + row)[C - 1];
      product<K, C, 1>(16, C, by_unit + top * C, tall[0], [&](int row, int, int i, Vector x) {
        at(next, skip + i) = x + keep[row] * at(weights, skip + i) + carry * at(velocity, skip + i);
      });
      product<K, C, 1>(16, C, by_unit + top * C, tall[1], [&](int, int, int i, Vector x) {
        at(next_velocity, skip + i) = x + coast * at(velocity, skip + i);
      });
    }
  }

  // Backpropagates `d_state` in place, from the end of the chunk to its start.
  void differentiate(const Real* state, Real* d_state, const Written& w) {
    Real* d_shares = call.d_shares + (shares - call.shares);
    Real *d_read = tall[0], *d_read_rows = tall[1], *d_delta_y = tall[2], *d_k = tall[3], *d_q = tall[4];
    Real *d_q_hidden = wide[0], *d_active = wide[1], *d_delta_hidden = wide[2], *spare = wide[3];
    Real *met = square[0], *turned = square[1], *d_met = square[2];
    const Real *steps = shares + STEPS, *w1 = state, *w2 = state + 2 * layer;

    // The read of the second layer.
    load(call.read, d_read_rows, d_read);
    across<C, C>(K, w.delta_y, d_read, d_met);
    EACH(C, C) {
      at(d_shares, STEPS + i) = at(overlap, i) * at(d_met, i);
      at(met, i) = at(steps, i) * at(overlap, i), at(d_met, i) *= at(steps, i);
    }
    transpose<C, C>(met, turned), times<C, C>(K, d_read, turned, d_delta_y);
    transpose<C, C>(d_met, turned), times<C, C>(open, q_active, turned, d_active);
    times<C, C>(open, w.active, d_met, d_q_hidden);
    times<K, C>(open, w2, d_read, d_delta_hidden);
    times<K, C>(open, w2 + layer, d_read, spare);
    EACH(open, C) {
      const Vector keep = at(kept(row), column), carry = at(shares, CARRIED + column);
      const Vector of_weights = at(d_delta_hidden, i), of_velocity = at(spare, i);
      const Vector d = at(d_q_hidden, i) = (at(d_q_hidden, i) + keep * of_weights + carry * of_velocity) *
                                           mask(row, column) * slope(at(q_hidden, i), at(q_gate, i));
      if (opens_at[row] < C)
        at(d_shares, opens_at[row] * C + column) += at(q_active, i) * of_weights + d * at(q_weights, i);
      at(d_shares, CARRIED + column) += at(q_active, i) * of_velocity + d * at(q_velocity, i);
      at(q_weights, i) = d * keep, at(q_velocity, i) = d * carry;  // now their gradients
    }

    // The read of the first.
    across<C, C>(open, w.delta_hidden, d_q_hidden, d_met);
    EACH(C, C) at(d_shares, STEPS + i) += at(qk, i) * at(d_met, i), at(d_met, i) *= at(steps, i);
    transpose<C, C>(scores, turned), times<C, C>(open, d_q_hidden, turned, d_delta_hidden);
    transpose<C, C>(d_met, turned), times<C, C>(K, q, turned, d_k);
    times<C, C>(K, w.k, d_met, d_q);
    across<K, C, true>(open, w1, q_weights, d_q);
    across<K, C, true>(open, w1 + layer, q_velocity, d_q);
    store(d_q, call.d_q);

    // The update.
    through_update(state, d_state, d_shares, w.delta_hidden, w.k, d_delta_hidden, d_k);
    through_update(w2, d_state + 2 * layer, d_shares, w.active, w.delta_y, d_active, d_delta_y);

    // The inner gradient, which brings in the second derivatives of SiLU and of the norm.
    Real *d_delta_active = spare, *d_error = tall[4], *d_y = tall[5], *d_hidden = d_active;
    EACH(open, C)
    at(d_delta_active, i) = mask(row, column) * slope(at(w.hidden, i), at(w.gate, i)) * at(d_delta_hidden, i);
    across<K, C, true>(open, w2, d_delta_active, d_delta_y);
    for (int column = 0; column < C; column += LANES) {
      const Vector scale = at(w.scale, column), d_along = mean(d_delta_y, w.normed, column);
      for (int i = column; i < K * C; i += C) {
        at(d_error, i) = scale * (at(d_delta_y, i) - at(w.normed, i) * d_along);
        at(d_y, i) = at(d_error, i) - scale * (at(d_delta_y, i) * at(w.along, column) + at(w.error, i) * d_along);
      }
      const Vector radial = mean(d_y, w.normed, column) + mean(d_delta_y, w.delta_y, column);
      for (int i = column; i < K * C; i += C) at(d_y, i) = scale * (at(d_y, i) - at(w.normed, i) * radial);
    }
    times<K, C, true>(open, w2, d_y, d_active);
    EACH(open, C) {
      const Vector x = at(w.hidden, i), gate = at(w.gate, i);
      const Vector curvature = gate * (1 - gate) * (2 + x * (1 - 2 * gate));
      at(d_hidden, i) = mask(row, column) *
                        (slope(x, gate) * at(d_active, i) + curvature * at(d_delta_hidden, i) * at(w.delta_active, i));
    }
    across<K, C, true>(open, w1, d_hidden, d_k);
    EACH(K, C) at(d_k, i) += at(d_error, i), at(d_error, i) = -at(d_error, i);
    store(d_k, call.d_k), store(d_error, call.d_v);

    Real* d_y_rows = tall[0];
    transpose<K, C>(d_y, d_y_rows);
    for (int top = 0; top < open; top += 16) {  // a few units at a time stay in the L1 cache
      const int unit = top * C;
      Real *d1 = d_state + top * K, *d2 = d1 + 2 * layer;
      carry_back(top, d1, q_weights + unit, q_velocity + unit, q_rows);
      times<C, K, true>(16, d_hidden + unit, w.k_rows, d1);
      carry_back(top, d2, by_weights + unit, by_velocity + unit, d_read_rows);
      times<C, K, true>(16, d_delta_active + unit, w.delta_y_rows, d2);
      times<C, K, true>(16, w.active + unit, d_y_rows, d2);
    }
  }

  void through_update(const Real* weights, const Real* d_next, Real* d_shares, const Real* by_unit,
                      const Real* by_coordinate, Real* d_by_unit, Real* d_by_coordinate) {
    Real *met = wide[3], *scaled = wide[0];
    for (int part = 0; part < 2; ++part) {
      const int to = part ? TO_VELOCITY : TO_WEIGHTS;
      times<K, C>(open, d_next + part * layer, by_coordinate, met);
      for (int column = 0; column < C; column += LANES) {
        const Vector share = at(shares, to + column);
        Vector sum = {};
        for (int i = column; i < open * C; i += C) {
          at(d_by_unit, i) += share * at(met, i), at(scaled, i) = share * at(by_unit, i);
          sum += at(by_unit, i) * at(met, i);
        }
        at(d_shares, to + column) += sum;
      }
      across<K, C, true>(open, d_next + part * layer, scaled, d_by_coordinate);
    }
    Vector d_carry = {}, d_coast = {}, d_keep[C + 1] = {};
    for (int row = 0; row < open; ++row) {
      Vector keep = {}, carry = {}, coast = {};
      for (int i = row * K; i < (row + 1) * K; i += LANES) {
        keep += at(d_next, i) * at(weights, i);
        carry += at(d_next, i) * at(weights, layer + i);
        coast += at(d_next, layer + i) * at(weights, layer + i);
      }
      d_keep[opens_at[row]] += keep, d_carry += carry, d_coast += coast;
    }
    for (int opening = 0; opening < C; ++opening) d_shares[opening * C + C - 1] += total(d_keep[opening]);
    d_shares[CARRIED + C - 1] += total(d_carry), d_shares[COAST] += total(d_coast);
  }

  // For 16 units: the state's gradient through decay, momentum and the queries' read.
  void carry_back(int top, Real* d_weights, const Real* of_weights, const Real* of_velocity, const Real* rows) {
    const Real carry = shares[CARRIED + C - 1], coast = shares[COAST];
    Real *d_velocity = d_weights + layer, keep[16];
    for (int row = 0; row < 16; ++row) keep[row] = kept(top + row)[C - 1];
    product<K, C, 1>(16, C, of_velocity, rows, [&](int, int, int i, Vector x) {
      at(d_velocity, i) = x + carry * at(d_weights, i) + coast * at(d_velocity, i);
    });
    product<K, C, 1>(16, C, of_weights, rows,
                     [&](int row, int, int i, Vector x) { at(d_weights, i) = x + keep[row] * at(d_weights, i); });
  }
};

extern "C" void forward(const Call* call) {
  const int64_t spans = (call->chunks + call->span - 1) / call->span;
  prefer_huge_pages(call->saved, call->sequences * spans * 4 * call->units * K);
  in_threads(call->threads, [=](auto next) { Head(*call).forward(next); });
}

extern "C" void backward(const Call* call) {
  in_threads(call->threads, [=](auto next) { Head(*call).backward(next); });
}
