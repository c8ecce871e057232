// Random programs against a model of NCCL's rules of order and grouping.
//
//   TUTTI_ORDER_PROGRAMS  how many random programs to run on each number of ranks (24; on Nccl, 10)
//   TUTTI_ORDER_SEED      the first one's seed; each next one has the next (1)
#include <map>
#include <span>

#include "order_model.hpp"
#include "trials.hpp"

using namespace faults;
using namespace support;

namespace {

/// Runs this rank's part of a program, which must be accepted or else refused.
void try_program(Trials& t, const order::Program& program, bool accepted) {
  using order::Kind;
  std::vector<std::pair<std::span<float>, float>> results;  // one for each call
  std::map<std::pair<Kind, int>, int> messages;
  for (const order::Launch& launch : program[order::to_size(t.rank)]) {
    for (const order::Call& call : launch) {
      // A message holds its sender and its place among that pair's.
      const int place = ++messages[{call.kind, call.peer}];
      const int before = call.kind == Kind::send ? 100 * place + t.rank : t.rank + 1;
      const auto ranks = static_cast<int>(program.size());
      const int after = call.kind == Kind::all_reduce  ? ranks * (ranks + 1) / 2
                        : call.kind == Kind::broadcast ? call.peer + 1
                        : call.kind == Kind::recv      ? 100 * place + call.peer
                                                       : before;
      results.emplace_back(t.buffer(call.count, static_cast<float>(before)), static_cast<float>(after));
    }
  }
  const auto calls = [&](Comm& comm) {
    auto result = results.begin();
    for (const order::Launch& launch : program[order::to_size(t.rank)]) {
      tutti::Group group{comm};
      for (const order::Call& call : launch) {
        const std::span<float> buffer = result++->first;
        if (call.kind == Kind::all_reduce) tutti::all_reduce(group, buffer);
        if (call.kind == Kind::broadcast) tutti::broadcast(group, buffer, call.peer);
        if (call.kind == Kind::send) tutti::send(group, buffer, call.peer);
        if (call.kind == Kind::recv) tutti::recv(group, buffer, call.peer);
      }
    }
  };
  accepted ? t.accepts(results, calls) : t.refuses({"rank ", " at random_order_test.cpp:"}, calls);
}

}  // namespace

TEST_CASE("random programs are refused exactly when they break a rule", "[faults][order]") {
  const int programs = tutti::detail::env_int("TUTTI_ORDER_PROGRAMS", 1).value_or(on_host ? 24 : 10);
  const int first_seed = tutti::detail::env_int("TUTTI_ORDER_SEED", 0).value_or(1);
  const int ranks = GENERATE_RANKS(2, 3, 4);
  try_on(ranks, [&](Trials& t) {
    for (int seed = first_seed; seed < first_seed + programs; ++seed) {
      order::Rng rng{order::to_size(seed)};
      const order::Program program = order::random_program(ranks, rng);
      const order::Verdict verdict = order::Rules{program}.verdict();
      INFO("TUTTI_ORDER_SEED=" << seed << order::describe(program));
      // On Nccl a ring passes if its messages fit NCCL's buffers.
      if (on_host || verdict != order::Verdict::ring)
        try_program(t, program, verdict == order::Verdict::accepted);
    }
  });
}

TEST_CASE("the default seeds' programs break each rule, and some break none", "[faults][order]") {
  std::map<order::Verdict, int> verdicts;
  for (const int ranks : {2, 3, 4}) {
    for (std::size_t seed = 1; seed <= 24; ++seed) {
      order::Rng rng{seed};
      ++verdicts[order::Rules{order::random_program(ranks, rng)}.verdict()];
    }
  }
  CHECK(verdicts.size() == 6);
}
