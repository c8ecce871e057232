// Joining and cutting along a dimension, against the reference table and plain loops.
#include <string>

#include "support/table.hpp"
#include "support/targets.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Dim;
using tutti::Shape;
using tutti::view;

namespace {

Shape times(Shape shape, std::size_t axis, int factor) {
  shape[axis] *= factor;
  return shape;
}

/// The elements of a tensor whose index along `axis` lies in the rank's share.
Ints share_of(const Ints& whole, const Shape& shape, std::size_t axis, int rank, int ranks) {
  std::size_t stride = 1;
  for (std::size_t inner = axis + 1; inner < shape.size(); ++inner)
    stride *= static_cast<std::size_t>(shape[inner]);
  const auto extent = static_cast<std::size_t>(shape[axis]);
  Ints share;
  for (std::size_t i = 0; i < whole.size(); ++i) {
    if (static_cast<int>(i / stride % extent) * ranks / static_cast<int>(extent) == rank)
      share.push_back(whole[i]);
  }
  return share;
}

Ints numbered(const Shape& shape) { return counting(tutti::element_count(shape), 1); }

Ints scaled(Ints values, int factor) {
  for (int& value : values) value *= factor;
  return values;
}

/// A numbered tensor, and this rank's part of it along one axis.
struct Case {
  Comm& comm;
  Shape part_shape;
  std::size_t axis;
  Dim dim{static_cast<int>(axis) - (axis % 2 == 0 ? 0 : static_cast<int>(part_shape.size()))};
  Shape whole_shape = times(part_shape, axis, comm.size());
  Ints whole = numbered(whole_shape);
  Ints part = share_of(whole, whole_shape, axis, comm.rank(), comm.size());
  int root = static_cast<int>(axis + 1) % comm.size();
  bool is_root = comm.rank() == root;
  int sum_of_factors = comm.size() * (comm.size() + 1) / 2;

  Array<int> own_part = upload(comm, part);
  Array<int> roots_whole = upload(comm, is_root ? whole : Ints{});
  Array<int> multiple = upload(comm, scaled(whole, comm.rank() + 1));
  tutti::View<int, Backend::memory> to_join = view(own_part, part_shape);
  tutti::View<int, Backend::memory> to_scatter = view(roots_whole, is_root ? whole_shape : Shape{0});
  tutti::View<int, Backend::memory> to_reduce = view(multiple, whole_shape);

  void into_outputs(TargetKind kind) const {
    auto out = unwritten(comm, whole.size());
    call_in(kind, comm,
            [&](auto& to) { return tutti::all_gather(to, to_join, view(out, whole_shape), dim); });
    check_holds(comm, out, whole);

    out = unwritten(comm, whole.size());
    call_in(kind, comm, [&](auto& to) { return tutti::gather(to, to_join, out, root, dim); });
    check_holds(comm, out, is_root ? whole : Ints(whole.size(), -1));

    out = unwritten(comm, part.size());
    call_in(kind, comm, [&](auto& to) { return tutti::scatter(to, to_scatter, out, root, dim); });
    check_holds(comm, out, part);

    call_in(kind, comm, [&](auto& to) { return tutti::reduce_scatter(to, to_reduce, out, dim); });
    check_holds(comm, out, scaled(part, sum_of_factors));
  }

  void check_result(const Array<int>& result, const Shape& shape, const Ints& want) const {
    CHECK(to_string(result.shape()) == to_string(shape));
    check_holds(comm, result, want);
  }

  void into_new_arrays() const {
    check_result(tutti::all_gather(comm, to_join, dim), whole_shape, whole);
    check_result(tutti::scatter(comm, to_scatter, root, dim), part_shape, part);

    auto scattered = tutti::scatter(comm.async(), to_scatter, root, dim);
    auto greatest = tutti::reduce_scatter(comm.async(), to_reduce, tutti::max, dim);
    check_result(greatest.get(), part_shape, scaled(part, comm.size()));
    check_result(scattered.get(), part_shape, part);

    tutti::Group group{comm};
    const auto gathered = tutti::gather(group, to_join, root, dim);
    static_cast<void>(tutti::all_gather(group, to_join, dim));  // the group keeps a dropped result alive
    const auto summed = tutti::reduce_scatter(group, to_reduce, dim);
    group.launch();
    check_result(gathered, is_root ? whole_shape : Shape{0}, is_root ? whole : Ints{});
    check_result(summed, part_shape, scaled(part, sum_of_factors));
  }
};

/// From a tensor that is sharded along `join` to the same one sharded along `cut`.
void check_resharding(Comm& comm, const Shape& block, std::size_t cut, std::size_t join, TargetKind kind) {
  const Shape before = times(block, cut, comm.size());
  const Shape whole_shape = times(before, join, comm.size());
  const Ints whole = numbered(whole_shape);
  const auto in = upload(comm, share_of(whole, whole_shape, join, comm.rank(), comm.size()));
  const Ints want = share_of(whole, whole_shape, cut, comm.rank(), comm.size());
  const Dim cut_dim{static_cast<int>(cut)};
  const Dim join_dim{static_cast<int>(join) - static_cast<int>(block.size())};

  auto out = unwritten(comm, want.size());
  call_in(kind, comm,
          [&](auto& to) { return tutti::all_to_all(to, view(in, before), out, cut_dim, join_dim); });
  check_holds(comm, out, want);

  const auto result = tutti::all_to_all(comm, view(in, before), cut_dim, join_dim);
  CHECK(result.shape() == times(block, join, comm.size()));
  check_holds(comm, result, want);
}

}  // namespace

TEST_CASE("gathers along a dimension equal the reference table", "[along]") {
  const std::vector<Row> table = read_table("collectives.tsv");
  for (const int ranks : {2, 3, 4}) {
    on_world(ranks, [&](Comm& comm) {
      // Every rank makes the call of every row, and the row's own rank compares.
      int compared = 0;
      for (const Row& row : table) {
        const bool to_root = row.at("op") == "gather";
        if ((!to_root && row.at("op") != "all_gather") || std::stoi(row.at("size")) != ranks) continue;
        const Shape shape{numbers(row.at("input_shapes"))};
        const auto in = upload(comm, counting(tutti::element_count(shape), 1000 * (comm.rank() + 1)));
        const Dim dim{std::stoi(row.at("dim"))};
        const auto out = to_root ? tutti::gather(comm, view(in, shape), std::stoi(row.at("root")), dim)
                                 : tutti::all_gather(comm, view(in, shape), dim);
        if (std::stoi(row.at("rank")) != comm.rank()) continue;
        const auto values = numbers(row.at("output_values"));
        CHECK(out.shape() == Shape{numbers(row.at("output_shapes"))});
        check_holds(comm, out, Ints(values.begin(), values.end()));
        ++compared;
      }
      CHECK(compared >= 8);
    });
  }
}

TEST_CASE("calls along every dimension equal a plain loop, on every kind of target", "[along]") {
  for (const int ranks : ranks_to_test({1, 2, 3, 4, 8})) {
    on_world(ranks, [](Comm& comm) {
      for (const Shape& shape : {Shape{2, 3, 5}, Shape{3, 0, 2}}) {
        for (std::size_t axis = 0; axis < shape.size(); ++axis) {
          const Case one{comm, shape, axis};
          for (const TargetKind kind : target_kinds) one.into_outputs(kind);
          one.into_new_arrays();
          for (std::size_t join = 0; join < shape.size(); ++join) {
            if (join != axis) check_resharding(comm, shape, axis, join, target_kinds[(axis + join) % 3]);
          }
        }
      }
      // Parts of more than 64 KiB: in short runs that straddle a slot's end, and in runs longer than a slot.
      Case{comm, {173, 101}, 1}.into_outputs(TargetKind::grouped);
      Case{comm, {2, 16'411}, 1}.into_outputs(TargetKind::asynchronous);
      if (comm.size() <= 4) check_resharding(comm, {7, 23, 103}, 1, 2, TargetKind::ordered);
    });
  }
}

TEST_CASE("an all_to_all may cut and join one dimension", "[along]") {
  on_world(2, [](Comm& comm) {
    const auto in = upload(comm, counting(8, 10 * comm.rank()));
    check_holds(comm, tutti::all_to_all(comm, view(in, {2, 4}), Dim{1}, Dim{1}),
                comm.rank() == 0 ? Ints{0, 1, 10, 11, 4, 5, 14, 15} : Ints{2, 3, 12, 13, 6, 7, 16, 17});
  });
}

TEST_CASE("the strided copies keep to the order of the call's stream", "[along]") {
  on_world(2, [](Comm& comm) {
    const Stream stream;
    const auto source = upload(comm, counting(4, 10 * comm.rank()));
    auto in = unwritten(comm, 4);
    auto joined = unwritten(comm, 8);
    auto summed = unwritten(comm, 4);
    stream.delay();
    tutti::copy(comm.on(stream.get()), source, in);
    tutti::all_gather(comm.on(stream.get()), view(in, {2, 2}), joined, Dim{1});
    tutti::reduce_scatter(comm.on(stream.get()), view(joined, {2, 4}), summed, Dim{1});
    stream.synchronize();
    check_holds(comm, summed, scaled(counting(4, 10 * comm.rank()), 2));
  });
}

TEST_CASE("a bad dimension or shape is refused, and the output is untouched", "[along]") {
  on_world(2, [](Comm& comm) {
    auto in = upload(comm, counting(6, 0));
    auto out = unwritten(comm, 12);
    const auto matrix = view(in, {2, 3});
    const auto gather_into = [&](tutti::View<int, Backend::memory> from, const Shape& shape, int dim) {
      return [=, &comm, &out] { tutti::all_gather(comm, from, view(out, shape), Dim{dim}); };
    };
    check_throws<ArgumentError>(gather_into(matrix, {12}, 2), {"[2, 3]", "no dimension 2", "along_test.cpp"});
    check_throws<ArgumentError>(gather_into(matrix, {12}, -3), {"no dimension -3"});
    check_throws<ArgumentError>(gather_into(matrix, {4, 3}, 1),
                                {"output is [4, 3]", "dimension 1", "[2, 6]"});
    check_throws<ArgumentError>(gather_into(view(in), {12}, 1), {"[6]", "tutti::view"});
    check_throws<ArgumentError>(gather_into(view(out.subview(0, 6), {2, 3}), {12}, 1), {"overlap"});
    check_throws<ArgumentError>(gather_into({nullptr, {0, INT64_MAX}}, {12}, 1),
                                {"cannot be joined", "2 ranks"});
    check_throws<ArgumentError>([&] { static_cast<void>(tutti::reduce_scatter(comm, matrix, Dim{1})); },
                                {"dimension 1", "[2, 3]", "does not divide among 2"});
    check_throws<ArgumentError>([&] { tutti::all_to_all(comm, matrix, out, Dim{0}, Dim{1}); },
                                {"[12]", "[1, 6]"});
    check_throws<ArgumentError>([&] { static_cast<void>(tutti::gather(comm, matrix, 2, Dim{1})); },
                                {"root 2"});

    StridedTensor odd{in.data(), 6, {3, 2}, {1, 3}};
    check_throws<ArgumentError>([&] { tutti::all_gather(comm, odd, out, Dim{1}); }, {"transposed"});
    odd = {in.data(), 6, {2, 4}, {4, 1}};
    check_throws<ArgumentError>([&] { tutti::all_gather(comm, odd, out, Dim{1}); }, {"[2, 4]", "6 elements"});

    // Only the root has a shape to be wrong, and all ranks hear of it.
    const auto roots = comm.rank() == 1 ? matrix : in.subview(0, 0);
    check_throws<ArgumentError>([&] { static_cast<void>(tutti::scatter(comm, roots, 1, Dim{1})); },
                                {"dimension 1", "[2, 3]", "does not divide among 2"});

    check_holds(comm, out, Ints(12, -1));
    tutti::all_gather(comm, matrix, out, Dim{1});
    check_holds(comm, out, {0, 1, 2, 0, 1, 2, 3, 4, 5, 3, 4, 5});
  });
}

TEST_CASE("ranks whose shapes or dimensions differ get a MismatchError that shows them", "[along][faults]") {
  const int call = GENERATE(0, 1, 2, 3);
  on_world(2, [call](Comm& comm) {
    const auto in = upload(comm, counting(24, 0));
    auto out = unwritten(comm, 48);
    const auto own = view(in, comm.rank() == 0 ? Shape{6, 4} : Shape{4, 6});
    const auto mismatch = [&] {
      if (call == 0) static_cast<void>(tutti::all_gather(comm, own));
      if (call == 1) tutti::reduce_scatter(comm, own, out.subview(0, 12), Dim{0});
      if (call == 2) tutti::all_to_all(comm, own, out.subview(0, 24), Dim{0}, Dim{0});
      if (call == 3) tutti::gather(comm, view(in, {1, 24}), out, 0, Dim{comm.rank()});
      tutti::barrier(comm);
    };
    call == 3 ? check_throws<tutti::MismatchError>(
                    mismatch, {"[1, 24], joined along dimension 0", "[1, 24], joined along dimension 1"})
              : check_throws<tutti::MismatchError>(mismatch, {"shape [6, 4]", "shape [4, 6]"});
  });
}

TEST_CASE("shapes that need a Dim are refused without one, and other shapes are free", "[along]") {
  on_world(2, [](Comm& comm) {
    auto part = upload(comm, counting(6, 6 * comm.rank()));
    auto whole = unwritten(comm, 12);
    auto other = unwritten(comm, 12);
    const auto narrow = view(part, {2, 3});
    const auto wide = view(whole, {2, 6});
    check_throws<ArgumentError>(
        [&] { tutti::all_gather(comm, narrow, wide); },
        {"input is [2, 3]", "output [2, 6]", "all_gather with tutti::Dim{1}", "along_test.cpp"});
    check_throws<ArgumentError>([&] { tutti::gather(comm, narrow, wide, 0); }, {"Dim{1}"});
    check_throws<ArgumentError>([&] { tutti::scatter(comm, wide, narrow, 0); }, {"Dim{1}"});
    check_throws<ArgumentError>([&] { tutti::reduce_scatter(comm, wide, narrow); }, {"Dim{1}"});
    check_throws<ArgumentError>([&] { tutti::all_to_all(comm, wide, view(other, {4, 3})); },
                                {"Dim{1}, tutti::Dim{0}"});
    check_throws<ArgumentError>([&] { tutti::all_gather(comm, narrow, view(whole, {2, 3, 2})); },
                                {"input as [2, 3, 1]", "Dim{2}"});
    check_throws<ArgumentError>(
        [&] { tutti::all_gather_coalesced(comm, std::span{&narrow, 1}, std::span{&wide, 1}); }, {"Dim{1}"});
    check_throws<ArgumentError>([&] { tutti::all_gather_v(comm, narrow, wide, {6, 6}); },
                                {"differ in dimension 1"});
    check_throws<ArgumentError>([&] { tutti::reduce_scatter_v(comm, wide, narrow, {6, 6}); },
                                {"differ in dimension 1"});
    check_holds(comm, whole, Ints(12, -1));

    const std::pair<Shape, Shape> sound[] = {
        {{2, 3}, {4, 3}}, {{2, 3}, {2, 2, 3}}, {{1, 6}, {1, 12}}, {{6}, {2, 6}}, {{2, 3}, {12}}};
    for (std::size_t index = 0; index < std::size(sound); ++index) {
      const auto& [in, out] = sound[(index + rank_of(comm)) % std::size(sound)];  // the ranks need not agree
      auto joined = unwritten(comm, 12);
      tutti::all_gather(comm, view(part, in), view(joined, out));
      check_holds(comm, joined, counting(12, 0));
    }
  });
}

TEST_CASE("a gather's root is a rank of its communicator", "[along]") {
  on_world(3, [](Comm& world) {
    const auto pair = world.new_group({2, 1});
    if (!pair) return;
    const auto own = upload(*pair, Ints{world.rank()});
    check_holds(*pair, tutti::gather(*pair, own, 1), world.rank() == 1 ? Ints{2, 1} : Ints{});
  });
}
