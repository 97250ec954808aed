// Titans on a CPU, a head per thread, so that its state stays in the cache.
// proteus/ops/titans/fused.py has the tensors' shapes. K and C are set when compiling.
//
// Activations are [unit or coordinate][token], so a vector runs over a chunk's tokens. Units
// interact only through the error, so each pass handles them in tiles of U, one tile at a time.
// With two or more threads for each head, a team shares a head's tiles, and adds up its sums over units.
#include "threads.h"

struct Call {
  int64_t sequences, heads, chunks, span, units, threads;
  const Real *q, *k, *v, *shares, *initial;
  const int64_t* openings;
  const Real* constants;
  Real *state, *saved_states, *saved_steps, *output;
  Real *d_q, *d_k, *d_v, *d_shares, *d_initial;  // going backward, `state` and `output` hold gradients
};

constexpr int U = 16;
constexpr int LARGEST_TEAM = 4;  // every member repeats the work on the tokens, and reads the others' sums
constexpr int KEPT = 0, STEPS = C, CARRIED = STEPS + C * C, TO_WEIGHTS = CARRIED + C;
constexpr int TO_VELOCITY = TO_WEIGHTS + C, COAST = TO_VELOCITY + C, SHARES = COAST + C;

#define EACH_OWN_TILE(units) for (int top = team.rank * U; top < (units); top += team.size * U)

using ByUnit = Real[U * C];
using ByCoordinate = Real[K * C];
using Square = Real[C * C];

INLINE Vector slope(Vector x, Vector gate) { return gate * (1 + x * (1 - gate)); }

// A chunk's vectors, as [K][C] and as [C][K].
struct alignas(64) Tokens {
  ByCoordinate columns, rows;
};

// The keys' activations and inner gradients for a tile of units.
struct alignas(64) Tile {
  ByUnit hidden, gate, active, slope, delta_active, delta_hidden;
};

// A tile's gradients, passed from `through_read_and_update` to `through_error`.
struct alignas(64) TileGradient {
  ByUnit active, slope;
};

class alignas(64) Head {
  // Of the current chunk.
  Tokens q, k, delta_y, d_y, d_error;
  ByCoordinate by_part[3], sums[3], scaled[2][2], d_k, d_delta_y;
  Square qk, scores, overlap, turned_scores, d_overlap, turned_d_overlap, d_scores, spare;
  Real d_shares[SHARES], bound[C], mask_of[(C + 1) * C] = {};
  const Real *shares = nullptr, *initial = nullptr;
  int64_t first_token = 0;
  int open = 0;               // no unit from here on is open
  std::vector<int> opens_at;  // the token at which each unit opens; C for a locked one

  const Call& call;
  Team& team;
  const int D, layer;  // the state is w1, z1, w2, z2, each [D][K]
  const int64_t token_stride;
  const Real floor, error_weight;

 public:
  Head(const Call& call, Team& team)
      : opens_at(call.units), call(call), team(team), D(call.units), layer(D * K), token_stride(call.heads * K),
        floor(call.constants[1]), error_weight(call.constants[2]) {
    for (int opening = 0; opening < C; ++opening)
      std::fill_n(mask_of + opening * (C + 1), C - opening, call.constants[0]);
  }

  template <class Next>
  void forward(Next next) {
    Arena arena;
    std::vector<Tile> tiles(D / U);
    Real* state = arena.take(4 * layer);
    for (int64_t sequence; (sequence = next()) < call.sequences;) {
      copy_own(call.state + sequence * 4 * layer, state);
      for (int chunk = 0; chunk < call.chunks; ++chunk) {
        if (call.saved_states && chunk % call.span == 0) copy_own(state, saved_state(sequence, chunk));
        Real* saved = call.saved_steps ? saved_step(sequence, chunk) : nullptr;
        enter(sequence, chunk);
        find_error(state, tiles.data());
        if (saved && team.leads())
          std::copy_n(delta_y.columns, K * C, saved + D * C), std::copy_n(bound, C, saved + (D + K) * C);
        read_and_update(state, tiles.data(), saved);
      }
      copy_own(state, call.state + sequence * 4 * layer);
    }
  }

  template <class Next>
  void backward(Next next) {
    Arena arena;
    std::vector<Tile> tiles(call.span * D / U);
    std::vector<TileGradient> d_tiles(D / U);
    std::vector<Real*> states;
    for (int n = 0; n < call.span; ++n) states.push_back(n ? arena.take(4 * layer) : nullptr);
    Real *d_state = arena.take(4 * layer), *d_initial = arena.take(layer);
    for (int64_t sequence; (sequence = next()) < call.sequences;) {
      copy_own(call.state + sequence * 4 * layer, d_state);
      std::fill_n(d_initial, layer, 0);
      for (int first = (call.chunks - 1) / call.span * call.span; first >= 0; first -= call.span) {
        const int count = std::min(call.span, call.chunks - first);
        Real* const start = states[0] = saved_state(sequence, first);
        for (int n = 0; n < count; ++n) {
          const int before = n ? open : D;
          enter_again(sequence, first + n);
          for (int part = 0; part < 4 && open > before; ++part)  // units that have just opened
            std::copy_n(start + part * layer + before * K, (open - before) * K, states[n] + part * layer + before * K);
          scale_writes();
          EACH_OWN_TILE(open) {
            Tile& tile = tiles[(n * D + top) / U];
            activate(states[n], top, tile), descend(states[n], top, tile);
            if (n + 1 < count) update(states[n], states[n + 1], top, tile);
          }
        }
        for (int n = count - 1; n >= 0; --n) {
          enter_again(sequence, first + n);
          const Tile* own = &tiles[n * D / U];
          through_read_and_update(states[n], d_state, d_initial, own, d_tiles.data(), saved_step(sequence, first + n));
          through_error(states[n], d_state, own, d_tiles.data());
        }
      }
      copy_own(d_state, call.state + sequence * 4 * layer);
      copy_own(d_initial, call.d_initial + sequence * layer, 1);
    }
  }

 private:
  Real* saved_state(int64_t sequence, int chunk) {
    const int64_t spans = (call.chunks + call.span - 1) / call.span;
    return call.saved_states + (sequence * spans + chunk / call.span) * 4 * layer;
  }

  // A member works on a copy, as its core's prefetches would take the adjacent tiles from the others.
  void copy_own(const Real* from, Real* to, int parts = 4) {
    for (int part = 0; part < parts; ++part)
      EACH_OWN_TILE(D) std::copy_n(from + part * layer + top * K, U * K, to + part * layer + top * K);
  }

  Real* saved_step(int64_t sequence, int chunk) {
    return call.saved_steps + (sequence * call.chunks + chunk) * (D + K + 1) * C;
  }

  void enter(int64_t sequence, int chunk) {
    const int64_t batch = sequence / call.heads, head = sequence % call.heads, *openings = call.openings + batch * D;
    first_token = (batch * call.chunks + chunk) * C * token_stride + head * K;
    shares = call.shares + (sequence * call.chunks + chunk) * SHARES;
    initial = call.initial + head * layer;
    open = 0;
    for (int unit = 0; unit < D; ++unit) {
      opens_at[unit] = std::clamp<int64_t>(openings[unit] - int64_t(chunk) * C, 0, C);
      if (opens_at[unit] < C) open = unit / U * U + U;
    }
    load(call.k, k);
  }

  void enter_again(int64_t sequence, int chunk) {
    enter(sequence, chunk);
    const Real* saved = saved_step(sequence, chunk);
    std::copy_n(saved + D * C, K * C, delta_y.columns), std::copy_n(saved + (D + K) * C, C, bound);
    transpose<K, C>(delta_y.columns, delta_y.rows);
  }

  // The units' scale where a unit is open, and zero where it is locked.
  Vector mask(int unit, int column) { return at(mask_of, opens_at[unit] * C + column); }

  void load(const Real* from, Tokens& to) {
    for (int t = 0; t < C; ++t) std::copy_n(from + first_token + t * token_stride, K, to.rows + t * K);
    transpose<C, K>(to.rows, to.columns);
  }

  void store(const Real* columns, Real* to) { transpose<K, C>(columns, to + first_token, C, token_stride); }

  static void clear(ByCoordinate x) { std::fill_n(x, K * C, 0); }

  static Real squared_length(const Real* row) {
    Vector sum = {};
    for (int i = 0; i < K; i += LANES) sum += at(row, i) * at(row, i);
    return total(sum);
  }

  // What multiplies W₀, W and Z in the weights that the token `t` reads.
  Real part_share(int part, int t) { return part == 0 ? 1 - shares[KEPT + t] : shares[(part == 1 ? KEPT : CARRIED) + t]; }

  void activate(const Real* state, int top, Tile& tile) {
    times<K, C>(U, state + top * K, k.columns, tile.hidden);
    EACH(U, C) {
      const Vector x = at(tile.hidden, i), gate = at(tile.gate, i) = sigmoid(x), scale = mask(top + row, column);
      at(tile.active, i) = scale * x * gate, at(tile.slope, i) = scale * slope(x, gate);
    }
  }

  void descend(const Real* state, int top, Tile& tile) {
    times<K, C>(U, state + 2 * layer + top * K, delta_y.columns, tile.delta_active);
    EACH(U, C) at(tile.delta_hidden, i) = at(tile.slope, i) * at(tile.delta_active, i);
  }

  void find_error(const Real* state, Tile* tiles) {
    Real* error = delta_y.columns;
    if (team.leads()) {
      load(call.v, delta_y);
      EACH(K, C) at(error, i) = at(k.columns, i) - at(error, i);
    } else {
      clear(error);
    }
    std::fill_n(bound, C, team.leads() ? floor : 0);
    EACH_OWN_TILE(open) {
      Tile& tile = tiles[top / U];
      const Real* w2 = state + 2 * layer + top * K;
      activate(state, top, tile);
      across<K, C, true>(U, w2, tile.active, error);
      Real length[U];
      for (int row = 0; row < U; ++row) length[row] = squared_length(w2 + row * K);
      EACH(U, C)
      at(bound, column) += at(tile.active, i) * at(tile.active, i) + length[row] * at(tile.slope, i) * at(tile.slope, i);
    }
    team.sum({{error, K * C}, {bound, C}});
    EACH(K, C) at(bound, column) += error_weight * at(error, i) * at(error, i);
    EACH(K, C) at(error, i) /= at(bound, column);
    transpose<K, C>(delta_y.columns, delta_y.rows);
  }

  void meet_queries() {
    load(call.q, q);
    across<C, C>(K, k.columns, q.columns, qk);
    EACH(C, C) at(scores, i) = at(shares, STEPS + i) * at(qk, i), at(overlap, i) = Vector{};
  }

  void read_and_update(Real* state, Tile* tiles, Real* saved) {
    meet_queries(), scale_writes();
    EACH(K, C) {
      const Vector x = at(q.columns, i), kept = at(shares, KEPT + column);
      at(by_part[0], i) = (1 - kept) * x, at(by_part[1], i) = kept * x, at(by_part[2], i) = at(shares, CARRIED + column) * x;
    }
    clear(sums[0]), clear(sums[1]);
    EACH_OWN_TILE(open) {
      alignas(64) ByUnit read;
      Tile& tile = tiles[top / U];
      const Real* w1 = state + top * K;
      descend(state, top, tile);
      times<C, C>(U, tile.delta_hidden, scores, read);
      times<K, C, true>(U, initial + top * K, by_part[0], read);
      times<K, C, true>(U, w1, by_part[1], read);
      times<K, C, true>(U, w1 + layer, by_part[2], read);
      if (saved) std::copy_n(read, U * C, saved + top * C);
      EACH(U, C) at(read, i) *= mask(top + row, column) * sigmoid(at(read, i));
      across<C, C, true>(U, tile.active, read, overlap);
      across<K, C, true>(U, w1 + 2 * layer, read, sums[0]);
      across<K, C, true>(U, w1 + 3 * layer, read, sums[1]);
      update(state, state, top, tile);
    }
    EACH(C, C) at(overlap, i) *= at(shares, STEPS + i);
    if (!team.leads()) clear(q.columns);
    EACH(K, C)
    at(q.columns, i) += at(shares, KEPT + column) * at(sums[0], i) + at(shares, CARRIED + column) * at(sums[1], i);
    times<C, C, true>(K, delta_y.columns, overlap, q.columns);
    team.sum({{q.columns, K * C}});
    if (team.rank == team.size - 1) store(q.columns, call.output);  // while the leader loads the next values
  }

  // scaled[layer][weights or velocity], as [C][K].
  void scale_writes() {
    for (int second = 0; second < 2; ++second)
      for (int part = 0; part < 2; ++part)
        EACH(C, K) at(scaled[second][part], i) = shares[TO_WEIGHTS + part * C + row] * at((second ? delta_y : k).rows, i);
  }

  // A locked unit has its initial weights, no velocity and no gradient, and so stays as it is.
  void update(const Real* state, Real* next, int top, const Tile& tile) {
    const Real keep = shares[KEPT + C - 1], carry = shares[CARRIED + C - 1], coast = shares[COAST];
    const Real *w0 = initial + top * K, *w1 = state + top * K, *z1 = w1 + layer, *w2 = z1 + layer, *z2 = w2 + layer;
    Real *next_w1 = next + top * K, *next_z1 = next_w1 + layer, *next_w2 = next_z1 + layer, *next_z2 = next_w2 + layer;
    product<K, C, 1>(U, C, tile.delta_hidden, scaled[0][0], [=](int, int, int i, Vector x) {
      at(next_w1, i) = at(w0, i) + (x + keep * (at(w1, i) - at(w0, i)) + carry * at(z1, i));
    });
    product<K, C, 1>(U, C, tile.delta_hidden, scaled[0][1],
                     [=](int, int, int i, Vector x) { at(next_z1, i) = x + coast * at(z1, i); });
    product<K, C, 1>(U, C, tile.active, scaled[1][0],
                     [=](int, int, int i, Vector x) { at(next_w2, i) = x + keep * at(w2, i) + carry * at(z2, i); });
    product<K, C, 1>(U, C, tile.active, scaled[1][1],
                     [=](int, int, int i, Vector x) { at(next_z2, i) = x + coast * at(z2, i); });
  }

  // With `through_error`, backpropagates `d_state` in place, from the end of the chunk to its start.
  void through_read_and_update(const Real* state, Real* d_state, Real* d_initial, const Tile* tiles,
                               TileGradient* d_tiles, const Real* q_hidden) {
    std::fill_n(d_shares, SHARES, 0);
    meet_queries(), load(call.output, d_y);
    across<C, C>(K, delta_y.columns, d_y.columns, spare);
    EACH(C, C) at(d_overlap, i) = at(shares, STEPS + i) * at(spare, i), at(d_scores, i) = Vector{};
    transpose<C, C>(scores, turned_scores), transpose<C, C>(d_overlap, turned_d_overlap);
    for (int part = 0; part < 3; ++part) EACH(C, K) at(by_part[part], i) = part_share(part, row) * at(q.rows, i);
    for (int part = 0; part < 2; ++part) EACH(C, K) at(scaled[1][part], i) = part_share(part + 1, row) * at(d_y.rows, i);
    for (Real* x : {sums[0], sums[1], sums[2], d_k, d_delta_y}) clear(x);

    EACH_OWN_TILE(open) {
      alignas(64) ByUnit read, d_q_hidden, of_weights, of_velocity, d_delta_hidden;
      const Tile& tile = tiles[top / U];
      TileGradient& d_tile = d_tiles[top / U];
      const Real *w0 = initial + top * K, *w1 = state + top * K, *w2 = w1 + 2 * layer;
      Real *d_w0 = d_initial + top * K, *d_w1 = d_state + top * K, *d_w2 = d_w1 + 2 * layer;

      // The read.
      times<K, C>(U, w2, d_y.columns, of_weights);
      times<K, C>(U, w2 + layer, d_y.columns, of_velocity);
      times<C, C>(U, tile.active, d_overlap, d_q_hidden);
      EACH(U, C) {
        const Vector x = at(q_hidden, top * C + i), gate = sigmoid(x), scale = mask(top + row, column);
        const Vector active = at(read, i) = scale * x * gate;
        const Vector d = at(d_q_hidden, i) + at(shares, KEPT + column) * at(of_weights, i) +
                         at(shares, CARRIED + column) * at(of_velocity, i);
        at(d_q_hidden, i) = d * scale * slope(x, gate);
        at(d_shares, KEPT + column) += active * at(of_weights, i);
        at(d_shares, CARRIED + column) += active * at(of_velocity, i);
      }
      across<C, C, true>(U, tile.active, read, overlap);
      across<C, C, true>(U, tile.delta_hidden, d_q_hidden, d_scores);
      times<C, C>(U, read, turned_d_overlap, d_tile.active);
      times<C, C>(U, d_q_hidden, turned_scores, d_delta_hidden);
      across<K, C, true>(U, w0, d_q_hidden, sums[0]);
      across<K, C, true>(U, w1, d_q_hidden, sums[1]);
      across<K, C, true>(U, w1 + layer, d_q_hidden, sums[2]);

      // The update.
      through_write(d_w1, tile.delta_hidden, k.columns, d_delta_hidden, d_k);
      through_write(d_w2, tile.active, delta_y.columns, d_tile.active, d_delta_y);
      through_carry(w0, w1, d_w1);
      const Real lost = 1 - shares[KEPT + C - 1];
      product<K, C, 1>(U, C, d_q_hidden, by_part[0],
                       [=](int, int, int i, Vector x) { at(d_w0, i) += x + lost * at(d_w1, i); });
      carry_back(d_w1, d_q_hidden, by_part[1], by_part[2]);
      carry_back(d_w2, read, scaled[1][0], scaled[1][1]);

      // delta_hidden = slope * (w2 delta_y)
      Real* d_delta_active = d_delta_hidden;
      EACH(U, C) {
        at(d_tile.slope, i) = at(d_delta_hidden, i) * at(tile.delta_active, i);
        at(d_delta_active, i) *= at(tile.slope, i);
      }
      across<K, C, true>(U, w2, d_delta_active, d_delta_y);
      times<C, K, true>(U, d_delta_active, delta_y.rows, d_w2);
    }

    EACH(C, C) {
      const Vector steps = at(shares, STEPS + i);
      at(d_shares, STEPS + i) = at(overlap, i) * at(spare, i) + at(qk, i) * at(d_scores, i);
      at(overlap, i) *= steps, at(d_scores, i) *= steps;
    }
    transpose<C, C>(overlap, spare), times<C, C, true>(K, d_y.columns, spare, d_delta_y);
    transpose<C, C>(d_scores, spare), times<C, C, true>(K, q.columns, spare, d_k);
    Real* d_q = sums[0];
    EACH(K, C) {
      const Vector written = at(sums[1], i) - at(sums[0], i);
      at(d_shares, KEPT + column) += at(q.columns, i) * written;
      at(d_shares, CARRIED + column) += at(q.columns, i) * at(sums[2], i);
      at(d_q, i) += at(shares, KEPT + column) * written + at(shares, CARRIED + column) * at(sums[2], i);
    }
    times<C, C, true>(K, k.columns, d_scores, d_q);
    team.sum({{d_q, K * C}, {d_delta_y, K * C}, {d_shares, SHARES}});
    if (!team.leads()) return;
    EACH(K, C) at(d_q, i) += at(d_y.columns, i);
    store(d_q, call.d_q);
    std::copy_n(d_shares, SHARES, call.d_shares + (shares - call.shares));
  }

  // For a tile of one layer: the gradients of the two factors of its writes.
  void through_write(const Real* d_next, const Real* by_unit, const Real* by_coordinate,
                     Real* d_by_unit, Real* d_by_coordinate) {
    for (int part = 0; part < 2; ++part) {
      alignas(64) ByUnit met;
      times<K, C>(U, d_next + part * layer, by_coordinate, met);
      for (int column = 0; column < C; column += LANES) {
        const Vector share = at(shares, TO_WEIGHTS + part * C + column);
        Vector sum = {};
        for (int i = column; i < U * C; i += C) {
          at(d_by_unit, i) += share * at(met, i), sum += at(by_unit, i) * at(met, i);
          at(met, i) = share * at(by_unit, i);
        }
        at(d_shares, TO_WEIGHTS + part * C + column) += sum;
      }
      across<K, C, true>(U, d_next + part * layer, met, d_by_coordinate);
    }
  }

  // For a tile of both layers: the gradients of the scalars keep, carry and coast.
  void through_carry(const Real* w0, const Real* w1, const Real* d_w1) {
    const Real *z1 = w1 + layer, *w2 = z1 + layer, *z2 = w2 + layer;
    const Real *d_z1 = d_w1 + layer, *d_w2 = d_z1 + layer, *d_z2 = d_w2 + layer;
    Vector keep[2] = {}, carry[2] = {}, coast[2] = {};
    EACH(U, K) {
      keep[0] += at(d_w1, i) * (at(w1, i) - at(w0, i)), keep[1] += at(d_w2, i) * at(w2, i);
      carry[0] += at(d_w1, i) * at(z1, i), carry[1] += at(d_w2, i) * at(z2, i);
      coast[0] += at(d_z1, i) * at(z1, i), coast[1] += at(d_z2, i) * at(z2, i);
    }
    d_shares[KEPT + C - 1] += total(keep[0] + keep[1]);
    d_shares[CARRIED + C - 1] += total(carry[0] + carry[1]);
    d_shares[COAST] += total(coast[0] + coast[1]);
  }

  // For a tile of one layer: the state's gradient through decay, momentum and the queries' read.
  void carry_back(Real* d_weights, const Real* by_unit, const Real* of_weights, const Real* of_velocity) {
    const Real keep = shares[KEPT + C - 1], carry = shares[CARRIED + C - 1], coast = shares[COAST];
    Real* d_velocity = d_weights + layer;
    product<K, C, 1>(U, C, by_unit, of_velocity, [=](int, int, int i, Vector x) {
      at(d_velocity, i) = x + carry * at(d_weights, i) + coast * at(d_velocity, i);
    });
    product<K, C, 1>(U, C, by_unit, of_weights,
                     [=](int, int, int i, Vector x) { at(d_weights, i) = x + keep * at(d_weights, i); });
  }

  // delta_y = error / bound, which brings in SiLU's second derivative.
  void through_error(const Real* state, Real* d_state, const Tile* tiles, const TileGradient* d_tiles) {
    alignas(64) Real d_squares[C] = {};  // twice the bound's gradient
    EACH(K, C) at(d_squares, column) += at(d_delta_y, i) * at(delta_y.columns, i);
    EACH(1, C) at(d_squares, i) *= -2 / at(bound, i);
    EACH(K, C) {
      const Vector of_square = error_weight * at(d_squares, column) * at(bound, column) * at(delta_y.columns, i);
      at(d_error.columns, i) = at(d_delta_y, i) / at(bound, column) + of_square;
    }
    transpose<K, C>(d_error.columns, d_error.rows);
    EACH_OWN_TILE(open) {
      alignas(64) ByUnit d_hidden;
      const Tile& tile = tiles[top / U];
      const TileGradient& d_tile = d_tiles[top / U];
      const Real *w1 = state + top * K, *w2 = w1 + 2 * layer;
      Real *d_w1 = d_state + top * K, *d_w2 = d_w1 + 2 * layer, d_length[U];
      times<K, C>(U, w2, d_error.columns, d_hidden);
      for (int row = 0; row < U; ++row) {
        const Real length = squared_length(w2 + row * K);
        Vector sum = {};
        for (int column = 0, i = row * C; column < C; column += LANES, i += LANES) {
          const Vector x = at(tile.hidden, i), gate = at(tile.gate, i), d_square = at(d_squares, column);
          const Vector bend = mask(top + row, column) * gate * (1 - gate) * (2 + x * (1 - 2 * gate));
          const Vector d_active = at(d_hidden, i) + at(d_tile.active, i) + d_square * at(tile.active, i);
          const Vector of_square = d_square * at(tile.slope, i);
          at(d_hidden, i) = at(tile.slope, i) * d_active + bend * (at(d_tile.slope, i) + length * of_square);
          sum += of_square * at(tile.slope, i);
        }
        d_length[row] = total(sum);
      }
      across<K, C, true>(U, w1, d_hidden, d_k);
      times<C, K, true>(U, d_hidden, k.rows, d_w1);
      product<K, C, 1>(U, C, tile.active, d_error.rows,
                       [&](int row, int, int i, Vector x) { at(d_w2, i) += x + d_length[row] * at(w2, i); });
    }
    team.sum({{d_k, K * C}});
    if (team.rank < team.size - 1) return;
    EACH(K, C) at(d_k, i) += at(d_error.columns, i);
    store(d_k, call.d_k);
    for (int t = 0; t < C; ++t) EACH(1, K) at(call.d_v + first_token + t * token_stride, i) = -at(d_error.rows, t * K + i);
  }
};

// A head's scratch space grows with K, so it is not put on a thread's stack.
template <class Pass>
void run(const Call& call, Pass pass) {
  const int largest = std::clamp<int64_t>(call.units / (2 * U), 1, LARGEST_TEAM);
  in_teams(call.threads, call.sequences, largest, 2 * K * C + SHARES,
           [&](Team& team, auto next) { pass(*std::make_unique<Head>(call, team), next); });
}

extern "C" void forward(const Call* call) {
  const int64_t spans = (call->chunks + call->span - 1) / call->span;
  prefer_huge_pages(call->saved_states, call->sequences * spans * 4 * call->units * K);
  prefer_huge_pages(call->saved_steps, call->sequences * call->chunks * (call->units + K + 1) * C);
  run(*call, [](Head& head, auto next) { head.forward(next); });
}

extern "C" void backward(const Call* call) {
  run(*call, [](Head& head, auto next) { head.backward(next); });
}
