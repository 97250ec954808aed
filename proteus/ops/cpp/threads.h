// Running a kernel on several cores.
#pragma once
#include <atomic>
#include <cfenv>
#include <thread>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "tiles.h"

// Calls work(rank, count) in each of `count` threads, of which there are at most `threads`.
template <class Work>
void on_threads(int threads, Work work) {
  if (threads == 1) return work(0, 1);
#ifdef _OPENMP
  // These are torch's threads. They spin for a while after each op, and would compete with new ones.
  std::fenv_t callers;  // so that all of them treat denormals alike
  std::fegetenv(&callers);
#pragma omp parallel  // with `num_threads`, libgomp would end the rest of its pool
  if (const int rank = omp_get_thread_num(); rank < threads) {
    std::fenv_t own;
    std::fegetenv(&own), std::fesetenv(&callers);
    work(rank, std::min(threads, omp_get_num_threads()));
    std::fesetenv(&own);
  }
#else
  std::vector<std::thread> others;
  for (int rank = 1; rank < threads; ++rank) others.emplace_back(work, rank, threads);
  work(0, threads);
  for (auto& other : others) other.join();
#endif
}

// Calls work(next) in each thread, where next() gives an index that no other thread gets.
template <class Work>
void in_threads(int threads, Work work) {
  std::atomic<int64_t> counter{0};
  on_threads(threads, [&](int, int) { work([&] { return counter++; }); });
}

// Asks for all of x at once: a line from another core's cache can take longer than one from memory.
template <bool TO_WRITE>
void prefetch(const Real* x, int64_t count) {
  for (int64_t i = 0; i < count; i += 64 / sizeof(Real)) __builtin_prefetch(x + i, TO_WRITE);
}

// A count that one thread raises, and others wait for.
class alignas(64) Progress {
  std::atomic<int64_t> count{0};

 public:
  void advance() { count.fetch_add(1, std::memory_order_release); }

  void await(int64_t least) const {
    // The other thread may need this core, so a wait of some 100 µs gives it up.
    for (int64_t tries = 0; count.load(std::memory_order_acquire) < least; ++tries)
      if (tries > 1 << 18) std::this_thread::yield();
  }
};

// One of the threads that share an item. Its copies of some sums are partial until it calls `sum`.
class Team {
 public:
  struct Member {
    Progress turns;
    Arena arena;
    Real* offers[2];  // a member may be a turn ahead of another
  };
  struct Array {
    Real* values;
    int count;  // a multiple of LANES
  };
  const int rank, size;

  Team(Member* members, int rank, int size, int capacity) : rank(rank), size(size), members(members) {
    for (Real*& offer : members[rank].offers) offer = size > 1 ? members[rank].arena.take(capacity) : nullptr;
  }

  bool leads() const { return rank == 0; }

  // Replaces each array by its sum over the members, all of which get the same bits.
  void sum(std::initializer_list<Array> arrays) {
    if (size == 1) return;
    const int side = turn++ % 2;
    Real* offer = members[rank].offers[side];
    for (const Array& array : arrays) offer = std::copy_n(array.values, array.count, offer);
    members[rank].turns.advance();
    const int length = offer - members[rank].offers[side];
    for (int member = 0; member < size; ++member) {
      members[member].turns.await(turn);
      const Real* part = members[member].offers[side];
      prefetch<false>(part, length);
      for (const auto [values, count] : arrays) {
        EACH(1, count) at(values, i) = member ? at(values, i) + at(part, i) : at(part, i);
        part += count;
      }
    }
    prefetch<true>(members[rank].offers[1 - side], length);  // the others have read it by now
  }

 private:
  Member* members;
  int64_t turn = 0;
};

// Like `in_threads`, with work(team, next). Spare threads join teams of up to `largest`, one for each item.
template <class Work>
void in_teams(int threads, int64_t items, int largest, int capacity, Work work) {
  std::atomic<int64_t> counter{0};
  std::vector<Team::Member> members(std::min<int64_t>(threads, items * largest));
  on_threads(members.size(), [&](int rank, int count) {
    const int size = std::max<int64_t>(1, count / items);
    Team team(&members[rank - rank % size], rank % size, size, capacity);
    int64_t own = rank / size;
    work(team, [&] { return size > 1 ? std::exchange(own, items) : counter++; });
  });
}
