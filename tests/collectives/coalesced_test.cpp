// Lists of tensors in one launch, against the reference table and plain loops.
#include <array>
#include <span>
#include <string>

#include "support/table.hpp"
#include "support/targets.hpp"

using namespace support;
using tutti::ArgumentError;

namespace {

using Arrays = std::vector<Array<int>>;
using Views = std::vector<tutti::View<int, Backend::memory>>;
using Sizes = std::vector<std::size_t>;

/// Tensor `index` of a rank, numbered as in the reference table.
Ints tensor(std::size_t index, int rank, std::size_t count) {
  return counting(count, 10'000 * static_cast<int>(index) + 1000 * (rank + 1));
}

Arrays inputs(const Comm& comm, const Sizes& sizes, std::size_t multiple = 1) {
  Arrays arrays;
  for (const std::size_t size : sizes)
    arrays.push_back(upload(comm, tensor(arrays.size(), comm.rank(), size * multiple)));
  return arrays;
}

Arrays outputs(const Comm& comm, const Sizes& sizes, std::size_t multiple = 1) {
  Arrays arrays;
  for (const std::size_t size : sizes) arrays.push_back(unwritten(comm, size * multiple));
  return arrays;
}

/// Each array as one view for each rank.
std::vector<Views> by_rank(const Comm& comm, Arrays& arrays) {
  std::vector<Views> lists;
  for (Array<int>& array : arrays) {
    const std::size_t part = array.size() / ranks_of(comm);
    lists.emplace_back();
    for (std::size_t rank = 0; rank < ranks_of(comm); ++rank)
      lists.back().push_back(array.subview(rank * part, part));
  }
  return lists;
}

void check_all(const Comm& comm, const Arrays& arrays, const std::vector<Ints>& want) {
  REQUIRE(arrays.size() == want.size());
  for (std::size_t index = 0; index < want.size(); ++index) check_holds(comm, arrays[index], want[index]);
}

/// Both forms of the all-gather, or of the reduce-scatter, whose parts have these sizes.
std::array<Arrays, 2> both_forms(Comm& comm, TargetKind kind, bool gathers, const Sizes& sizes) {
  const std::size_t ranks = ranks_of(comm);
  Arrays ins = inputs(comm, sizes, gathers ? 1 : ranks);
  std::array outs{outputs(comm, sizes, gathers ? ranks : 1), outputs(comm, sizes, gathers ? ranks : 1)};
  const auto lists = by_rank(comm, gathers ? outs[1] : ins);
  if (gathers) {
    call_in(kind, comm, [&](auto& to) { return tutti::all_gather_coalesced(to, ins, outs[0]); });
    call_in(kind, comm, [&](auto& to) { return tutti::all_gather_coalesced(to, ins, lists); });
  } else {
    call_in(kind, comm, [&](auto& to) { return tutti::reduce_scatter_coalesced(to, ins, outs[0]); });
    call_in(kind, comm, [&](auto& to) { return tutti::reduce_scatter_coalesced(to, lists, outs[1]); });
  }
  return outs;
}

void check_against_loops(Comm& comm, TargetKind kind, const Sizes& sizes) {
  std::vector<Ints> gathered(sizes.size());
  std::vector<Ints> scattered;
  std::vector<Ints> summed;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    const std::size_t size = sizes[index];
    scattered.emplace_back(size);
    summed.emplace_back(size);
    for (int rank = 0; rank < comm.size(); ++rank) {
      const Ints values = tensor(index, rank, size * ranks_of(comm));
      for (std::size_t i = 0; i < size; ++i) {
        gathered[index].push_back(values[i]);
        scattered[index][i] += values[rank_of(comm) * size + i];
        summed[index][i] += values[i];
      }
    }
  }
  for (const Arrays& outs : both_forms(comm, kind, true, sizes)) check_all(comm, outs, gathered);
  for (const Arrays& outs : both_forms(comm, kind, false, sizes)) check_all(comm, outs, scattered);
  Arrays buffers = inputs(comm, sizes);
  call_in(kind, comm, [&](auto& to) { return tutti::all_reduce_coalesced(to, buffers); });
  check_all(comm, buffers, summed);
}

template <class To, class List>
concept Reduces = requires(To to) { tutti::all_reduce_coalesced(to, std::declval<List>()); };

// A deferred call takes no temporary that owns the elements, and no call a const list of owners.
static_assert(Reduces<Comm&, Arrays> && !Reduces<tutti::Async<Backend>, Arrays>);
static_assert(Reduces<tutti::Async<Backend>, Views> && Reduces<tutti::Async<Backend>, std::span<Array<int>>>);
static_assert(!Reduces<Comm&, const Arrays&> && !Reduces<Comm&, std::vector<Array<bool>>&>);

}  // namespace

TEST_CASE("coalesced calls equal the reference table", "[coalesced]") {
  const std::vector<Row> table = read_table("collectives.tsv");
  for (const int ranks : {2, 3, 4}) {
    on_world(ranks, [&](Comm& comm) {
      int compared = 0;
      for (const Row& row : table) {
        const bool gathers = row.at("op") == "all_gather_coalesced";
        if (!row.at("op").ends_with("coalesced") || std::stoi(row.at("size")) != ranks) continue;
        Sizes sizes;
        for (const std::string& size : split(row.at(gathers ? "input_shapes" : "output_shapes"), ';'))
          sizes.push_back(std::stoul(size));
        const auto forms = both_forms(comm, TargetKind::ordered, gathers, sizes);
        if (std::stoi(row.at("rank")) != comm.rank()) continue;
        std::vector<Ints> want;
        for (const std::string& text : split(row.at("output_values"), ';')) {
          const auto values = numbers(text);
          want.emplace_back(values.begin(), values.end());
        }
        for (const Arrays& outs : forms) check_all(comm, outs, want);
        ++compared;
      }
      CHECK(compared == 6);
    });
  }
}

TEST_CASE("coalesced calls equal a plain loop, on every kind of target", "[coalesced]") {
  for (const int ranks : ranks_to_test({1, 2, 3, 4, 8})) {
    on_world(ranks, [](Comm& comm) {
      for (const TargetKind kind : target_kinds) {
        check_against_loops(comm, kind, {});
        check_against_loops(comm, kind, {3, 0, 1, 70});
      }
      check_against_loops(comm, TargetKind::asynchronous, {5, slot_bytes / sizeof(int) + 3, 2});
    });
  }
}

TEST_CASE("a coalesced call takes any range of buffers, and parts of different sizes", "[coalesced]") {
  on_world(2, [](Comm& comm) {
    auto weights = upload(comm, Ints{1, 5 * comm.rank()});
    auto biases = upload(comm, Ints{-comm.rank()});
    std::array tensors{tutti::view(weights), tutti::view(biases)};
    tutti::Work work = tutti::all_reduce_coalesced(comm.async(), tensors, tutti::max);
    work.wait();
    check_holds(comm, weights, {1, 5});
    check_holds(comm, biases, {0});

    std::array<Arrays, 1> parts{outputs(comm, {2, 1})};
    tutti::all_gather_coalesced(comm, std::array{tensors[rank_of(comm)]}, parts);
    check_all(comm, parts[0], {{1, 5}, {0}});
  });
}

TEST_CASE("one bad tensor is named, and none of the list is launched", "[coalesced]") {
  on_world(2, [](Comm& comm) {
    Arrays ins = inputs(comm, {2, 3});
    Arrays outs = outputs(comm, {4, 5});
    Arrays fewer = outputs(comm, {4});
    const std::vector<Views> lists{{outs[0].subview(0, 2), outs[0].subview(2, 2)}, {outs[1].subview(0, 3)}};
    const Views twice{tutti::view(outs[0]), tutti::view(outs[0])};
    {
      tutti::Group group{comm};
      check_throws<ArgumentError>([&] { tutti::all_gather_coalesced(group, ins, outs); },
                                  {"all_gather_coalesced", "tensor 1", "has 5 elements", "must have 6"});
    }
    check_throws<ArgumentError>([&] { tutti::all_gather_coalesced(comm, ins, fewer); },
                                {"2 inputs and 1 outputs"});
    check_throws<ArgumentError>([&] { tutti::all_gather_coalesced(comm, ins, lists); },
                                {"tensor 1", "1 buffers", "2 ranks"});
    check_throws<ArgumentError>([&] { tutti::reduce_scatter_coalesced(comm, outs, ins); },
                                {"reduce_scatter_coalesced", "tensor 1", "coalesced_test.cpp"});
    check_throws<ArgumentError>([&] { tutti::all_reduce_coalesced(comm, twice); }, {"tensor 1", "overlaps"});
    check_all(comm, outs, {Ints(4, -1), Ints(5, -1)});
    check_all(comm, ins, {tensor(0, comm.rank(), 2), tensor(1, comm.rank(), 3)});
    tutti::all_reduce_coalesced(comm, outs);
    check_all(comm, outs, {Ints(4, -2), Ints(5, -2)});
  });
}
