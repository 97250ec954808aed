// The rules with a matrix state S [K][V] on a CPU. K and V are set when compiling.
//
//     S = a S + k uᵀ,  y = Sᵀq,  with u = v, or u = beta (v - Sᵀp) for the delta rules
//
// In a chunk of C tokens, left[t][s] is the decay from s to t. Decay gradients are first taken with
// respect to the cumulative log decay. A name that ends in _t is a transpose, [coordinate][token].
//
// A thread takes a whole head, unless there are more threads than heads. They then run a relay: each
// takes a leg of a few chunks, and only what carries S, or its gradient, waits for the leg before.
// The arithmetic is the same either way.
#include "threads.h"

struct Call {
  int64_t sequences, heads, length, span, lag, threads;  // lag 1: p reads S before its decay
  const Real *q, *k, *v, *p, *log_decay, *beta;         // no beta: u = v. No p: p = k
  const int64_t* openings;
  Real *state, *saved, *y;  // no `saved`: nothing is kept for a backward pass
  Real *d_q, *d_k, *d_v, *d_p, *d_log_decay, *d_beta;  // going backward, `state` and `y` hold gradients
};

constexpr int C = 16, WIDEST = std::max(K, V);
constexpr int FORWARD_LEG = 8;  // chunks. Going backward, a leg is a span between two saved states

// What a chunk needs only within one of its methods.
struct Spare {
  Real *rows, *turned, *result_t, *d_square;

  explicit Spare(Arena& arena) {
    for (Real** x : {&rows, &turned, &result_t}) *x = arena.take(C * WIDEST);
    d_square = arena.take(C * C);
  }
};

// What a chunk's queries and gradients pass from one of its methods to the next.
struct Passed {
  Real *q, *scores, *d_y, *u_t, *d_u, *d_k;

  explicit Passed(Arena& arena) {
    for (Real** x : {&q, &d_k}) *x = arena.take(C * K);
    for (Real** x : {&d_y, &u_t, &d_u}) *x = arena.take(C * V);
    scores = arena.take(C * C);
  }
};

class Chunk : Spare, Passed {
  const Call& call;
  int open = 0, count = 0, opens_at[K];  // no row from `open` on is open; `count` tokens are real
  bool all_open = false;
  int64_t first = 0;  // the first token's place in [B, T, H]
  Real *k, *k_t, *p, *u, *error, *feedback, *left, beta[C];
  Real kept[C + 1];  // kept[t + 1] is the decay from the chunk's start through t
  Real d_kept = 0;   // the gradient of kept[C]

 public:
  Chunk(const Call& call, Arena& arena, Spare spare, Passed passed) : Spare(spare), Passed(passed), call(call) {
    for (Real** x : {&k, &k_t}) *x = arena.take(C * K);
    for (Real** x : {&u, &error}) *x = arena.take(C * V);
    p = call.p ? arena.take(C * K) : k;
    feedback = arena.take(C * C), left = arena.take((C + 1) * C) + C;  // the row before is zero
  }

  // The part of the write that does not depend on the state.
  void enter(int64_t sequence, int64_t chunk) {
    locate(sequence, chunk);
    load<K>(call.k, k), mask(k), transpose<C, K>(k, k_t);
    load<V>(call.v, u);
    kept[0] = 1;
    for (int t = 0; t < C; ++t) {
      const Real decay = t < count ? std::exp(call.log_decay[first + t * call.heads]) : 1;
      kept[t + 1] = kept[t] * decay;
      beta[t] = call.beta && t < count ? call.beta[first + t * call.heads] : 0;
      EACH(1, C) at(left, t * C + i) = decay * at(left, (t - 1) * C + i);
      left[t * C + t] = 1;
    }
    if (!call.beta) return;
    if (call.p) load<K>(call.p, p);
    meet(p, left - call.lag * C, feedback);
  }

  // Turns v into u.
  void correct(const Real* state) {
    if (!call.beta) return;
    const Real* before = kept + 1 - call.lag;
    product<V, K, 1>(C, open, p, state, [=, u = u, error = error](int t, int, int i, Vector x) {
      at(error, i) = at(u, i) - before[t] * x;
    });
    for (int t = 0; t < C; ++t) {
      Vector rest[V / LANES];
      EACH(1, V) rest[i / LANES] = at(error, t * V + i);
      for (int s = 0; s < t; ++s) EACH(1, V) rest[i / LANES] -= feedback[t * C + s] * at(u, s * V + i);
      EACH(1, V) at(u, t * V + i) = beta[t] * (at(error, t * V + i) = rest[i / LANES]);
    }
  }

  void update(const Real* state, Real* next) {
    const Real whole = kept[C];
    EACH(C, V) at(rows, i) = left[(C - 1) * C + row] * at(u, i);
    product<V, C, 1>(open, C, k_t, rows, [=](int, int, int i, Vector x) { at(next, i) = x + whole * at(state, i); });
    if (next != state) std::copy(state + open * V, state + K * V, next + open * V);
  }

  void read(const Real* state) {
    query();
    product<V, K, 1>(C, open, q, state, [this, y = rows](int t, int, int i, Vector x) { at(y, i) = kept[t + 1] * x; });
    times<C, V, true>(C, scores, u, rows);
    store<V>(rows, call.y);
  }

  // The backward pass has three parts, of which only the second needs the state's gradient.
  void enter_backward() {
    query();
    load<V>(call.y, d_y), transpose<C, V>(u, u_t);
    across<C, V>(C, scores, d_y, d_u);
  }

  // Backpropagates `d_state` in place, from the end of the chunk to its start.
  void carry_back(const Real* state, Real* d_state) {
    const Real *to_end = left + (C - 1) * C, whole = kept[C];
    against(d_state, u_t, to_end, d_k);
    product<V, K, 1>(C, open, k, d_state, [=, d_u = d_u](int s, int, int i, Vector x) { at(d_u, i) += to_end[s] * x; });
    d_kept = dot(d_state, state, open * V);
    EACH(C, V) at(rows, i) = kept[row + 1] * at(d_y, i);
    product<V, 1, K>(open, C, q, rows, [=](int, int, int i, Vector x) { at(d_state, i) = x + whole * at(d_state, i); });
    if (!call.beta) return;
    for (int t = C - 1; t >= 0; --t) {  // d_u becomes the gradient of the error, which is v's
      if (t < count) call.d_beta[first + t * call.heads] = row_dot<V>(d_u, error, t);
      EACH(1, V) at(d_u, t * V + i) *= beta[t];
      for (int s = 0; s < t; ++s) EACH(1, V) at(d_u, s * V + i) -= feedback[t * C + s] * at(d_u, t * V + i);
    }
    EACH(C, V) at(rows, i) = kept[row + 1 - call.lag] * at(d_u, i);
    product<V, 1, K>(open, C, p, rows, [=](int, int, int i, Vector x) { at(d_state, i) -= x; });
  }

  void differentiate(const Real* state) {
    Real d_totals[C + 1] = {}, *d_total = d_totals + 1, *d_x = rows;

    // The update.
    d_total[C - 1] = kept[C] * d_kept;
    for (int s = 0; s < C; ++s) {
      const Real d_to_end = row_dot<K>(k, d_k, s);
      d_total[C - 1] += d_to_end, d_total[s] -= d_to_end;
    }

    through_read(state, q, scores, d_y, 0, d_x, d_total);
    store<K>(d_x, call.d_q);
    if (call.beta) {
      Real* d_recalled = d_y;
      EACH(C, V) at(d_recalled, i) = -at(d_u, i);
      through_read(state, p, feedback, d_recalled, call.lag, d_x, d_total);
      if (call.p) store<K>(d_x, call.d_p);
      else EACH(C, K) at(d_k, i) += at(d_x, i);
    }
    mask(d_k), store<K>(d_k, call.d_k), store<V>(d_u, call.d_v);
    for (int t = C - 2; t >= 0; --t) d_total[t] += d_total[t + 1];
    for (int t = 0; t < count; ++t) call.d_log_decay[first + t * call.heads] = d_total[t];
  }

 private:
  void locate(int64_t sequence, int64_t chunk) {
    const int64_t batch = sequence / call.heads, *openings = call.openings + batch * K;
    first = (batch * call.length + chunk * C) * call.heads + sequence % call.heads;
    count = std::min<int64_t>(C, call.length - chunk * C);
    int latest = 0;
    for (int row = 0; row < K; ++row) {
      opens_at[row] = std::clamp<int64_t>(openings[row] - chunk * C, 0, C);
      latest = std::max(latest, opens_at[row]);
    }
    all_open = latest == 0;
    for (open = K; open && opens_at[open - 1] == C;) --open;
    open = (open + 15) / 16 * 16;
  }

  // The next chunk's rows are a token's width apart, which the CPU does not foresee.
  template <int N>
  void load(const Real* tokens, Real* to) {
    const int64_t stride = call.heads * N;
    tokens += first * N;
    EACH(count, N) {
      at(to, i) = at(tokens + row * stride, column);
      __builtin_prefetch(tokens + (row + C) * stride + column, 0, 2);
    }
    std::fill(to + count * N, to + C * N, 0);
  }

  template <int N>
  void store(const Real* from, Real* tokens) {
    const int64_t stride = call.heads * N;
    tokens += first * N;
    EACH(count, N) {
      at(tokens + row * stride, column) = at(from, i);
      __builtin_prefetch(tokens + (row + C) * stride + column, 0, 2);
    }
  }

  void mask(Real* x) {
    for (int t = 0; t < C && !all_open; ++t)
      for (int row = 0; row < K; ++row) x[t * K + row] = t < opens_at[row] ? 0 : x[t * K + row];
  }

  // out [C][C] = (a k_t) decay, over the open coordinates.
  void meet(const Real* a, const Real* decay, Real* out) {
    product<C, K, 1>(C, open, a, k_t, [=](int, int, int i, Vector x) { at(out, i) = x * at(decay, i); });
  }

  void query() { load<K>(call.q, q), meet(q, left, scores); }

  // out [C][K] = scale[t] x Sᵀ, from x_t [V][C].
  void against(const Real* state, const Real* x_t, const Real* scale, Real* out) {
    Real* out_t = result_t;
    product<C, V, 1>(open, V, state, x_t, [=](int, int t, int i, Vector x) { at(out_t, i) = at(scale, t) * x; });
    std::fill(out_t + open * C, out_t + K * C, 0);
    transpose<K, C>(out_t, out);
  }

  template <int N>
  static Real row_dot(const Real* a, const Real* b, int t) { return dot(a + t * N, b + t * N, N); }

  // For a read by x, which is q or p, and its `square` from `meet`: sets `d_x`, and adds to `d_k` and `d_total`.
  void through_read(const Real* state, const Real* x, const Real* square, const Real* d_read, int lag, Real* d_x,
                    Real* d_total) {
    transpose<C, V>(d_read, turned);
    against(state, turned, kept + 1 - lag, d_x);
    for (int t = 0; t < C; ++t) d_total[t - lag] += row_dot<K>(x, d_x, t);
    times<V, C>(C, d_read, u_t, d_square);
    if (square == feedback)  // a token's feedback excludes its own write
      for (int t = 0; t < C; ++t) d_square[t * C + t] = 0;
    for (int t = lag; t < C; ++t) d_total[t - lag] += row_dot<C>(square, d_square, t);
    EACH(C, C) at(d_total, column) -= at(square, i) * at(d_square, i), at(d_square, i) *= at(left, i - lag * C);
    times<C, K, true>(C, d_square, k, d_x);
    across<C, K, true>(C, d_square, x, d_k);
  }
};

// One thread's chunks, and the states at their starts. Its methods take the chunks from `start` on.
class Runner {
  const Call& call;
  const int64_t total;  // the chunks of a sequence
  Arena arena;
  std::vector<Chunk> chunks;
  std::vector<Real*> states;

 public:
  Runner(const Call& call, int64_t leg, bool is_relay) : call(call), total(ceiling(call.length, C)) {
    const Spare spare(arena);
    const Passed shared(arena);  // which stays in the cache
    for (int64_t n = 0; n < std::min(leg, total); ++n) {
      chunks.emplace_back(call, arena, spare, is_relay && n ? Passed(arena) : shared);
      states.push_back(leg > 1 ? arena.take(K * V) : nullptr);
    }
  }

  void forward(int64_t sequence) {
    Real* state = call.state + sequence * K * V;
    Chunk& chunk = chunks[0];
    for (int64_t n = 0; n < total; ++n) {
      save(sequence, n, state);
      chunk.enter(sequence, n);
      chunk.correct(state);
      chunk.read(state);
      chunk.update(state, state);
    }
  }

  void forward(int64_t sequence, int64_t leg, Progress& legs_done) {
    Real* state = call.state + sequence * K * V;
    const int64_t start = leg * FORWARD_LEG, length = std::min<int64_t>(FORWARD_LEG, total - start);
    for (int n = 0; n < length; ++n) chunks[n].enter(sequence, start + n);
    legs_done.await(leg);
    std::copy_n(state, K * V, states[0]);
    for (int n = 0; n < length; ++n) {
      chunks[n].correct(states[n]);
      chunks[n].update(states[n], n + 1 < length ? states[n + 1] : state);
    }
    legs_done.advance();
    for (int n = 0; n < length; ++n) save(sequence, start + n, states[n]), chunks[n].read(states[n]);
  }

  void backward(int64_t sequence) {
    for (int64_t span = spans() - 1; span >= 0; --span)
      for (int n = recompute(sequence, span) - 1; n >= 0; --n) {
        chunks[n].enter_backward();
        chunks[n].carry_back(states[n], call.state + sequence * K * V);
        chunks[n].differentiate(states[n]);
      }
  }

  void backward(int64_t sequence, int64_t leg, Progress& legs_done) {
    const int length = recompute(sequence, spans() - 1 - leg);
    for (int n = 0; n < length; ++n) chunks[n].enter_backward();
    legs_done.await(leg);
    for (int n = length - 1; n >= 0; --n) chunks[n].carry_back(states[n], call.state + sequence * K * V);
    legs_done.advance();
    for (int n = 0; n < length; ++n) chunks[n].differentiate(states[n]);
  }

 private:
  int64_t spans() const { return ceiling(total, call.span); }

  Real* saved(int64_t sequence, int64_t span) { return call.saved + (sequence * spans() + span) * K * V; }

  void save(int64_t sequence, int64_t chunk, const Real* state) {
    if (call.saved && chunk % call.span == 0) std::copy_n(state, K * V, saved(sequence, chunk / call.span));
  }

  // Runs a span's writes again, from its saved state, and returns how many chunks it has.
  int recompute(int64_t sequence, int64_t span) {
    const int length = std::min(call.span, total - span * call.span);
    states[0] = saved(sequence, span);
    for (int n = 0; n < length; ++n) {
      chunks[n].enter(sequence, span * call.span + n);
      chunks[n].correct(states[n]);
      if (n + 1 < length) chunks[n].update(states[n], states[n + 1]);
    }
    return length;
  }
};

// Calls pass(runner, sequence) for each head, or pass(runner, sequence, leg, legs_done) in a relay.
template <class Pass>
void run(const Call& call, int64_t leg, int64_t chunks_alone, Pass pass) {
  const int64_t legs = ceiling(call.length, C * leg);
  // About half of a leg waits for the one before, so a third thread for a head would idle.
  const int threads = std::min(call.threads, call.sequences * std::min<int64_t>(legs, 2));
  const bool is_relay = threads > call.sequences;
  std::vector<Progress> legs_done(is_relay ? call.sequences : 0);
  in_threads(threads, [&](auto next) {
    Runner runner(call, is_relay ? leg : chunks_alone, is_relay);
    for (int64_t item; (item = next()) < call.sequences * (is_relay ? legs : 1);) {
      const int64_t sequence = item % call.sequences;
      if (is_relay) pass(runner, sequence, item / call.sequences, legs_done[sequence]);
      else pass(runner, sequence);
    }
  });
}

extern "C" void forward(const Call* call) {
  prefer_huge_pages(call->y, call->sequences * call->length * V);
  run(*call, FORWARD_LEG, 1, [](Runner& runner, auto&&... part) { runner.forward(part...); });
}

extern "C" void backward(const Call* call) {
  for (Real* x : {call->d_q, call->d_k, call->d_p}) prefer_huge_pages(x, call->sequences * call->length * K);
  prefer_huge_pages(call->d_v, call->sequences * call->length * V);
  run(*call, call->span, call->span, [](Runner& runner, auto&&... part) { runner.backward(part...); });
}
