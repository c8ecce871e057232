// The collectives with a count for each rank, against plain loops.
#include <cstdint>

#include "support/targets.hpp"

using namespace support;
using tutti::ArgumentError;

namespace {

using Sizes = std::vector<std::size_t>;

/// What `from` sends to `to`, in a multiple of `unit` elements. Rank 1 has nothing for anyone.
Ints parcel(int from, int to, std::size_t unit) {
  const std::size_t count = from == 1 ? 0 : static_cast<std::size_t>((from + 2 * to + 1) % 3) * unit;
  return counting(count, 1'000'000 * from + 100'000 * to);
}

/// Parts one after another.
struct Joined {
  Ints values;
  Sizes counts;

  void add(const Ints& part) {
    values.insert(values.end(), part.begin(), part.end());
    counts.push_back(part.size());
  }

  void check(const Comm& comm, const tutti::Uneven<int, Backend::memory>& result) const {
    CHECK(result.counts == counts);
    check_holds(comm, result.values, values);
  }
};

void check_all_gather(Comm& comm, std::size_t unit) {
  Joined all;
  for (int rank = 0; rank < comm.size(); ++rank) all.add(parcel(rank, 0, unit));
  const auto in = upload(comm, parcel(comm.rank(), 0, unit));
  for (const TargetKind kind : target_kinds) {
    auto out = unwritten(comm, all.values.size());
    call_in(kind, comm, [&](auto& to) { return tutti::all_gather_v(to, in, out, all.counts); });
    check_holds(comm, out, all.values);
  }
  all.check(comm, tutti::all_gather_v(comm, in));
  all.check(comm, tutti::all_gather_v(comm.async(), in).get());

  auto whole = unwritten(comm, all.values.size());
  const auto own = whole.subview(
      std::accumulate(all.counts.begin(), all.counts.begin() + comm.rank(), std::size_t{0}), in.size());
  tutti::copy(comm, in, own);
  tutti::all_gather_v(comm, own, whole, all.counts);
  check_holds(comm, whole, all.values);
}

void check_reduce_scatter(Comm& comm, std::size_t unit) {
  Joined all;
  for (int rank = 0; rank < comm.size(); ++rank) all.add(parcel(rank, 0, unit));
  for (int& value : all.values) value += comm.rank();
  auto in = upload(comm, all.values);
  Ints total = parcel(comm.rank(), 0, unit);
  Ints greatest = total;
  for (int& value : total) value = value * comm.size() + comm.size() * (comm.size() - 1) / 2;
  for (int& value : greatest) value += comm.size() - 1;

  for (const TargetKind kind : target_kinds) {
    auto out = unwritten(comm, total.size());
    call_in(kind, comm, [&](auto& to) { return tutti::reduce_scatter_v(to, in, out, all.counts); });
    check_holds(comm, out, total);
  }
  auto out = unwritten(comm, total.size());
  tutti::reduce_scatter_v(comm.async(), in, out, tutti::max).wait();
  check_holds(comm, out, greatest);

  const auto own = in.subview(
      std::accumulate(all.counts.begin(), all.counts.begin() + comm.rank(), std::size_t{0}), total.size());
  tutti::reduce_scatter_v(comm, in, own);
  check_same(download(comm, own), total);
}

void check_all_to_all(Comm& comm, std::size_t unit) {
  Joined sent;
  Joined received;
  for (int peer = 0; peer < comm.size(); ++peer) {
    sent.add(parcel(comm.rank(), peer, unit));
    received.add(parcel(peer, comm.rank(), unit));
  }
  const auto in = upload(comm, sent.values);
  for (const TargetKind kind : target_kinds) {
    auto out = unwritten(comm, received.values.size());
    call_in(kind, comm,
            [&](auto& to) { return tutti::all_to_all_v(to, in, out, sent.counts, received.counts); });
    check_holds(comm, out, received.values);
  }
  received.check(comm, tutti::all_to_all_v(comm, in, sent.counts));
  received.check(comm, tutti::all_to_all_v(comm.async(), in, sent.counts).get());
}

}  // namespace

TEST_CASE("uneven calls equal a plain loop, though a rank has nothing to send", "[uneven]") {
  for (const int ranks : ranks_to_test({1, 2, 3, 4, 8})) {
    on_world(ranks, [](Comm& comm) {
      for (const std::size_t unit : {std::size_t{0}, std::size_t{3}, slot_bytes / sizeof(int) + 5}) {
        check_all_gather(comm, unit);
        check_reduce_scatter(comm, unit);
        check_all_to_all(comm, unit);
      }
    });
  }
}

TEST_CASE("Counts keeps a copy of a temporary list, and borrows a named one", "[uneven]") {
  on_world(2, [](Comm& comm) {
    const int n = comm.size();
    const tutti::Counts one{n};
    const tutti::Counts braced{n - 1, n};
    const tutti::Counts few = Sizes{1, 2};
    const tutti::Counts many = counting(40, 0);
    const Sizes reused{7, 7};  // in the memory of a list that is gone
    CHECK(Ints{static_cast<int>(one[0]), static_cast<int>(few[0]), static_cast<int>(many[0]),
               static_cast<int>(many[39])} == Ints{2, 1, 0, 39});

    Ints named{0, 0};
    const tutti::Counts borrowed = named;
    named[0] = 1;
    named[1] = 2;
    const auto in = upload(comm, counting(rank_of(comm) + 1, comm.rank()));
    for (const tutti::Counts& counts : {braced, few, borrowed}) {
      auto out = unwritten(comm, 3);
      tutti::all_gather_v(comm, in, out, counts);
      check_holds(comm, out, {0, 1, 2});
    }
  });
}

TEST_CASE("bad counts are refused, and the output is untouched", "[uneven]") {
  on_world(2, [](Comm& comm) {
    auto in = upload(comm, counting(2, 10 * comm.rank()));
    auto out = unwritten(comm, 4);
    const auto gather_with = [&](const std::vector<std::int64_t>& counts) {
      return [=, &comm, &in, &out] { tutti::all_gather_v(comm, in, out, counts); };
    };
    check_throws<ArgumentError>(gather_with({4}),
                                {"all_gather_v", "1 counts for 2 ranks", "uneven_test.cpp"});
    check_throws<ArgumentError>(gather_with({-1, 5}), {"rank 0 is -1"});
    check_throws<ArgumentError>(gather_with({INT64_MAX, INT64_MAX}), {"9223372036854775807", "4 elements"});
    check_throws<ArgumentError>(gather_with({2, 1}), {"add up to 3", "output has 4"});
    check_throws<ArgumentError>(gather_with({1, 3}), {"this rank's count is", "input has 2"});
    check_throws<ArgumentError>([&] { tutti::all_gather_v(comm, out.subview(1, 2), out, {2, 2}); },
                                {"overlap"});
    check_throws<ArgumentError>([&] { tutti::reduce_scatter_v(comm, in, out, {1, 1}); },
                                {"count is 1", "output has 4"});
    check_throws<ArgumentError>([&] { tutti::all_to_all_v(comm, in, out, {1, 1}, {2, 2}); },
                                {"sends itself 1", "expects 2"});
    check_throws<ArgumentError>([&] { tutti::all_to_all_v(comm, in, in, {1, 1}, {1, 1}); }, {"overlap"});

    // A rank's own mistake takes no place in the order, though the call would first have exchanged counts.
    if (comm.rank() == 0) {
      const tutti::View<int, Backend::memory> null{nullptr, 2};
      check_throws<ArgumentError>([&] { static_cast<void>(tutti::all_gather_v(comm, null)); }, {"null"});
      check_throws<ArgumentError>([&] { static_cast<void>(tutti::all_to_all_v(comm, in, Ints{2, 1})); },
                                  {"add up to 3"});
    }
    // One that shows only in the exchanged counts is every rank's.
    check_throws<ArgumentError>(
        [&] { tutti::reduce_scatter_v(comm, in.subview(0, 2 - rank_of(comm)), out.subview(0, 1)); },
        {"add up to 2", "rank 1 has 1"});

    check_holds(comm, out, Ints(4, -1));
    tutti::all_gather_v(comm, in, out, {2, 2});
    check_holds(comm, out, {0, 1, 10, 11});
  });
}
