// The rules with a matrix state S [K][V] on a CPU, a head per thread. K and V are set when compiling.
//
//     S = a S + k uᵀ,  y = Sᵀq,  with u = v, or u = beta (v - Sᵀp) for the delta rules
//
// In a chunk of C tokens, left[t][s] is the decay from s to t. Decay gradients are first taken with
// respect to the cumulative log decay. A name that ends in _t is a transpose, [coordinate][token].
#include "tiles.h"

struct Call {
  int64_t sequences, heads, length, span, lag, threads;  // lag 1: p reads S before its decay
  const Real *q, *k, *v, *p, *log_decay, *beta;         // no beta: u = v. No p: p = k
  const int64_t* openings;
  Real *state, *saved, *y;
  Real *d_q, *d_k, *d_v, *d_p, *d_log_decay, *d_beta;  // going backward, `state` and `y` hold gradients
};

constexpr int C = 16, WIDEST = std::max(K, V);

// The intermediates of a chunk's write. `kept[t + 1]` is the decay from the chunk's start through t.
struct Written {
  Real *k, *k_t, *p, *u, *error, *feedback, *left, kept[C + 1], beta[C];

  explicit Written(Arena& arena) {
    for (Real** x : {&k, &k_t, &p, &u, &error}) *x = arena.take(C * WIDEST);
    feedback = arena.take(C * C), left = arena.take((C + 1) * C) + C;  // the row before is zero
  }
};

class Head {
  const Call& call;
  const int chunks;
  Arena arena;
  Real *q, *scores, *d_square, *spare[7];
  // Of the current chunk.
  int open = 0, count = 0, opens_at[K];
  bool all_open = false;
  int64_t first = 0;  // its first token's place in [B, T, H]

 public:
  explicit Head(const Call& call) : call(call), chunks((call.length + C - 1) / C) {
    for (Real*& x : spare) x = arena.take(C * WIDEST);
    for (Real** x : {&scores, &d_square}) *x = arena.take(C * C);
    q = arena.take(C * K);
  }

  template <class Next>
  void forward(Next next) {
    Written w(arena);
    for (int64_t sequence; (sequence = next()) < call.sequences;) {
      Real *state = call.state + sequence * K * V, *y = spare[0];
      for (int chunk = 0; chunk < chunks; ++chunk) {
        if (call.saved && chunk % call.span == 0) std::copy_n(state, K * V, saved(sequence, chunk));
        enter(sequence, chunk);
        write(state, w);
        query(w);
        product<V, K, 1>(C, open, q, state, [&](int t, int, int i, Vector x) { at(y, i) = w.kept[t + 1] * x; });
        times<C, V, true>(C, scores, w.u, y);
        store<V>(y, call.y);
        update(state, state, w);
      }
    }
  }

  template <class Next>
  void backward(Next next) {
    std::vector<Written> written;
    Real* states = arena.take(call.span * K * V);
    for (int n = 0; n < call.span; ++n) written.emplace_back(arena);
    for (int64_t sequence; (sequence = next()) < call.sequences;)
      for (int start = (chunks - 1) / call.span * call.span; start >= 0; start -= call.span) {
        const int length = std::min<int>(call.span, chunks - start);
        std::copy_n(saved(sequence, start), K * V, states);
        for (int n = 0; n < length; ++n) {
          Real* state = states + n * K * V;
          enter(sequence, start + n);
          write(state, written[n]);
          if (n + 1 == length) break;
          update(state, state + K * V, written[n]);
          std::copy_n(state + open * V, (K - open) * V, state + (K + open) * V);
        }
        for (int n = length - 1; n >= 0; --n) {
          enter(sequence, start + n);
          query(written[n]);
          differentiate(states + n * K * V, call.state + sequence * K * V, written[n]);
        }
      }
  }

 private:
  Real* saved(int64_t sequence, int chunk) {
    return call.saved + (sequence * ((chunks + call.span - 1) / call.span) + chunk / call.span) * K * V;
  }

  void enter(int64_t sequence, int chunk) {
    const int64_t batch = sequence / call.heads;
    first = (batch * call.length + chunk * C) * call.heads + sequence % call.heads;
    count = std::min<int64_t>(C, call.length - chunk * C);
    open = 0, all_open = true;
    for (int row = 0; row < K; ++row) {
      opens_at[row] = std::clamp<int64_t>(call.openings[batch * K + row] - chunk * C, 0, C);
      if (opens_at[row] < C) open = row / 16 * 16 + 16;
      all_open &= opens_at[row] == 0;
    }
  }

  template <int N>
  void load(const Real* tokens, Real* rows) {
    EACH(count, N) at(rows, i) = at(tokens + (first + row * call.heads) * N, column);
    std::fill(rows + count * N, rows + C * N, 0);
  }

  template <int N>
  void store(const Real* rows, Real* tokens) {
    EACH(count, N) at(tokens + (first + row * call.heads) * N, column) = at(rows, i);
  }

  void mask(Real* rows) {
    for (int t = 0; t < C && !all_open; ++t)
      for (int row = 0; row < K; ++row) rows[t * K + row] = t < opens_at[row] ? 0 : rows[t * K + row];
  }

  // out [C][C] = a b_t, over the open coordinates.
  void meet(const Real* a, const Real* b_t, Real* out) {
    product<C, K, 1>(C, open, a, b_t, [=](int, int, int i, Vector x) { at(out, i) = x; });
  }

  void write(const Real* state, Written& w) {
    load<K>(call.k, w.k), mask(w.k), transpose<C, K>(w.k, w.k_t);
    load<V>(call.v, w.u);
    w.kept[0] = 1;
    for (int t = 0; t < C; ++t) {
      const Real decay = t < count ? std::exp(call.log_decay[first + t * call.heads]) : 1;
      w.kept[t + 1] = w.kept[t] * decay;
      w.beta[t] = call.beta && t < count ? call.beta[first + t * call.heads] : 0;
      EACH(1, C) at(w.left, t * C + i) = decay * at(w.left, (t - 1) * C + i);
      w.left[t * C + t] = 1;
    }
    if (!call.beta) return;
    load<K>(call.p ? call.p : call.k, w.p);
    meet(w.p, w.k_t, w.feedback);
    EACH(C, C) at(w.feedback, i) *= at(w.left, i - call.lag * C);
    product<V, K, 1>(C, open, w.p, state, [&](int t, int, int i, Vector x) {
      at(w.error, i) = at(w.u, i) - w.kept[t + 1 - call.lag] * x;
    });
    for (int t = 0; t < C; ++t) {
      Vector error[V / LANES];
      EACH(1, V) error[i / LANES] = at(w.error, t * V + i);
      for (int s = 0; s < t; ++s) EACH(1, V) error[i / LANES] -= w.feedback[t * C + s] * at(w.u, s * V + i);
      EACH(1, V) at(w.u, t * V + i) = w.beta[t] * (at(w.error, t * V + i) = error[i / LANES]);
    }
  }

  void query(const Written& w) {
    load<K>(call.q, q);
    meet(q, w.k_t, scores);
    EACH(C, C) at(scores, i) *= at(w.left, i);
  }

  void update(const Real* state, Real* next, const Written& w) {
    Real *scaled = spare[1], kept = w.kept[C];
    EACH(C, V) at(scaled, i) = w.left[(C - 1) * C + row] * at(w.u, i);
    product<V, C, 1>(open, C, w.k_t, scaled, [=](int, int, int i, Vector x) { at(next, i) = x + kept * at(state, i); });
  }

  // out [C][K] = scale[t] rows Sᵀ, from rows_t [V][C].
  void against(const Real* state, const Real* rows_t, const Real* scale, Real* out) {
    Real* out_t = spare[6];
    product<C, V, 1>(open, V, state, rows_t, [=](int, int t, int i, Vector x) { at(out_t, i) = at(scale, t) * x; });
    std::fill(out_t + open * C, out_t + K * C, 0);
    transpose<K, C>(out_t, out);
  }

  template <int N>
  static Real dot(const Real* a, const Real* b, int t) {
    Vector sum = {};
    EACH(1, N) sum += at(a, t * N + i) * at(b, t * N + i);
    return total(sum);
  }

  // For x = (a k_t) left[t - lag], turns its gradient into that of a k_t, and adds to `d_total`.
  void through_decay(const Real* x, Real* d_x, const Written& w, int lag, Real* d_total) {
    for (int t = lag; t < C; ++t) d_total[t - lag] += dot<C>(x, d_x, t);
    EACH(C, C) at(d_total, column) -= at(x, i) * at(d_x, i), at(d_x, i) *= at(w.left, i - lag * C);
  }

  // Backpropagates `d_state` in place, from the end of the chunk to its start.
  void differentiate(const Real* state, Real* d_state, const Written& w) {
    Real *d_y = spare[0], *turned = spare[1], *u_t = spare[2], *d_u = spare[3], *d_k = spare[4], *d_x = spare[5];
    const Real *to_end = w.left + (C - 1) * C, kept = w.kept[C];
    Real d_totals[C + 1] = {}, *d_total = d_totals + 1;
    load<V>(call.y, d_y), transpose<C, V>(d_y, turned), transpose<C, V>(w.u, u_t);

    // The update.
    against(d_state, u_t, to_end, d_k);
    product<V, K, 1>(C, open, w.k, d_state, [=](int s, int, int i, Vector x) { at(d_u, i) = to_end[s] * x; });
    Vector d_kept = {};
    EACH(open, V) d_kept += at(d_state, i) * at(state, i);
    d_total[C - 1] = kept * total(d_kept);
    for (int s = 0; s < C; ++s) {
      const Real d_to_end = dot<K>(w.k, d_k, s);
      d_total[C - 1] += d_to_end, d_total[s] -= d_to_end;
    }

    // The read.
    against(state, turned, w.kept + 1, d_x);
    for (int t = 0; t < C; ++t) d_total[t] += dot<K>(q, d_x, t);
    times<V, C>(C, d_y, u_t, d_square);
    through_decay(scores, d_square, w, 0, d_total);
    times<C, K, true>(C, d_square, w.k, d_x), store<K>(d_x, call.d_q);
    across<C, K, true>(C, d_square, q, d_k);
    across<C, V, true>(C, scores, d_y, d_u);
    EACH(C, V) at(d_y, i) *= w.kept[row + 1];
    product<V, 1, K>(open, C, q, d_y, [=](int, int, int i, Vector x) { at(d_state, i) = x + kept * at(d_state, i); });

    if (call.beta) {
      for (int t = C - 1; t >= 0; --t) {  // d_u becomes the gradient of the error, which is v's
        if (t < count) call.d_beta[first + t * call.heads] = dot<V>(d_u, w.error, t);
        EACH(1, V) at(d_u, t * V + i) *= w.beta[t];
        for (int s = 0; s < t; ++s) EACH(1, V) at(d_u, s * V + i) -= w.feedback[t * C + s] * at(d_u, t * V + i);
      }
      Real *d_read = d_y, before[C];
      const int lag = call.lag;
      EACH(C, V) at(d_read, i) = -at(d_u, i);
      transpose<C, V>(d_read, turned), std::copy_n(w.kept + 1 - lag, C, before);
      against(state, turned, before, d_x);
      for (int t = 0; t < C; ++t) d_total[t - lag] += dot<K>(w.p, d_x, t);
      times<V, C>(C, d_read, u_t, d_square);
      for (int t = 0; t < C; ++t) d_square[t * C + t] = 0;  // a token's feedback excludes its own write
      through_decay(w.feedback, d_square, w, lag, d_total);
      times<C, K, true>(C, d_square, w.k, d_x);
      across<C, K, true>(C, d_square, w.p, d_k);
      EACH(C, V) at(d_read, i) *= before[row];
      product<V, 1, K>(open, C, w.p, d_read, [=](int, int, int i, Vector x) { at(d_state, i) += x; });
      if (call.p) store<K>(d_x, call.d_p);
      else EACH(C, K) at(d_k, i) += at(d_x, i);
    }
    mask(d_k), store<K>(d_k, call.d_k), store<V>(d_u, call.d_v);
    for (int t = C - 2; t >= 0; --t) d_total[t] += d_total[t + 1];
    for (int t = 0; t < count; ++t) call.d_log_decay[first + t * call.heads] = d_total[t];
  }
};

extern "C" void forward(const Call* call) {
  in_threads(call->threads, [=](auto next) { Head(*call).forward(next); });
}

extern "C" void backward(const Call* call) {
  in_threads(call->threads, [=](auto next) { Head(*call).backward(next); });
}
