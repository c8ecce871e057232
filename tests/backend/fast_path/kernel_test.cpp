// The fast path's kernel on the host, with a thread for each thread of each block of each rank.
#include <cmath>
#include <deque>
#include <limits>
#include <thread>

#include <tutti/backend/nccl/fast_path/error_monitor.hpp>
#include <tutti/backend/nccl/fast_path/topology.hpp>

#include "cases.hpp"
#include "host_block.hpp"
#include "support/checks.hpp"

namespace {

namespace fast_path = tutti::detail::fast_path;
using fast_path::Algorithm;
using fast_path::PathType;
using host_kernel::HostBlock;
using host_kernel::launch;
using host_kernel::threads_per_block;
using kernel_cases::Bytes;
using kernel_cases::Case;
using kernel_cases::CaseMemory;
using tutti::DType;
using tutti::detail::Kind;
using tutti::detail::Op;
using namespace std::chrono_literals;

/// One rank's GPU, and as much of a communicator as an ErrorMonitor needs.
class Rank {
 public:
  Rank(int rank, const fast_path::KernelConfig& config, std::chrono::milliseconds timeout)
      : info_{.name = "test", .rank = rank, .size = static_cast<int>(config.ranks), .timeout = timeout},
        memory_{std::aligned_alloc(alignof(fast_path::BarrierFlagTable), config.memory_bytes()), &std::free} {
    for (int member = 0; member < info_.size; ++member) info_.world_ranks.push_back(member);
    std::memset(memory_.get(), 0xFF, config.memory_bytes());
    channels() = {};
    monitor_.emplace(status, *this);
  }

  [[nodiscard]] fast_path::BarrierFlagTable& channels() const {
    return *static_cast<fast_path::BarrierFlagTable*>(memory_.get());
  }
  [[nodiscard]] const tutti::detail::CommInfo& info() const { return info_; }

  void fail(const tutti::detail::Failure& failure) {
    const std::lock_guard lock{mutex_};
    if (!failure_) failure_ = failure;
  }

  void check(std::string_view /*what*/ = {}, const tutti::Site& /*site*/ = {}) {
    const std::lock_guard lock{mutex_};
    if (failure_) raise(failure_->kind, {failure_->message});
  }

  fast_path::KernelStatus status{};

 private:
  tutti::detail::CommInfo info_;
  std::unique_ptr<void, void (*)(void*)> memory_;
  std::mutex mutex_;
  std::optional<tutti::detail::Failure> failure_;
  std::optional<fast_path::ErrorMonitor> monitor_;
};

constexpr std::size_t most_elements = 160;

class Machine {
 public:
  Machine(std::uint32_t count, std::size_t two_shot_bytes, std::chrono::milliseconds timeout = 60s)
      : config_{count, 3, threads_per_block, most_elements * count * sizeof(float), two_shot_bytes} {
    for (int rank = 0; rank < static_cast<int>(count); ++rank) ranks.emplace_back(rank, config_, timeout);
  }

  [[nodiscard]] fast_path::KernelArgs args(std::size_t rank, const CaseMemory& layout, Bytes& memory) {
    const auto timeout = static_cast<std::uint64_t>(ranks[rank].info().timeout / 1ns);
    fast_path::KernelArgs args{{{},
                                &ranks[rank].status,
                                timeout,
                                static_cast<std::uint32_t>(rank),
                                config_.ranks,
                                config_.staging_packs()},
                               fast_path::make_plan(layout.ops(rank, memory.data()), config_)};
    for (std::size_t other = 0; other < ranks.size(); ++other)
      args.comm.memory[other] = &ranks[other].channels();
    return args;
  }

  /// Runs `body` for the first `count` ranks at once.
  static void on_ranks(std::size_t count, const std::function<void(std::size_t)>& body) {
    std::vector<std::jthread> threads;
    for (std::size_t rank = 0; rank < count; ++rank) threads.emplace_back(body, rank);
  }

  /// Only the flags keep the ranks in step, so one may be a call ahead of another.
  void check_cases(unsigned seed) {
    std::vector<CaseMemory> layouts;
    for (const Case& call : kernel_cases::cases_up_to(most_elements, seed))
      layouts.emplace_back(call, ranks.size(), ++seed);
    on_ranks(ranks.size(), [&](std::size_t rank) {
      for (CaseMemory& layout : layouts) launch(args(rank, layout, layout.before[rank]));
    });
    for (const CaseMemory& layout : layouts) {
      INFO(layout.name());
      CHECK((layout.before == layout.after));
    }
    for (Rank& rank : ranks) rank.check();
  }

  std::deque<Rank> ranks;

 private:
  fast_path::KernelConfig config_;
};

Op call_of(Kind kind, DType dtype, std::size_t in, std::size_t out, tutti::Reduction op = tutti::sum) {
  return {.kind = kind, .reduction = op, .dtype = dtype, .in = {nullptr, in}, .out = {nullptr, out}};
}

}  // namespace

TEST_CASE("the fast path's kernel agrees with plain loops, bit for bit") {
  for (const std::uint32_t ranks : {2U, 3U, 8U}) {
    for (const std::size_t two_shot_bytes : {std::size_t{0}, SIZE_MAX})
      Machine{ranks, two_shot_bytes}.check_cases(ranks);
  }
}

TEST_CASE("the fast path's flags wrap around") {
  Machine machine{3, 200};
  constexpr std::uint64_t state = (std::uint64_t{1} << 32) - 10;
  for (Rank& rank : machine.ranks) {
    for (fast_path::Channel& channel : rank.channels().channels) {
      channel.state = state;
      for (auto& row : channel.flags) std::ranges::fill(row, state << 32);
    }
  }
  machine.check_cases(1);
}

TEST_CASE("a launch of the fast path can be replayed unchanged") {
  Machine machine{2, 0};
  CaseMemory layout{{.counts = {50}, .in_place = true}, 2, 1};
  Machine::on_ranks(2, [&](std::size_t rank) {
    const fast_path::KernelArgs args = machine.args(rank, layout, layout.before[rank]);
    for (int replay = 0; replay < 5; ++replay) launch(args);
  });
  for (std::size_t at = 0; at < 50 * sizeof(float); at += sizeof(float)) {
    float once = 0;
    float five_times = 0;
    std::memcpy(&once, &layout.after[1][at], sizeof once);
    std::memcpy(&five_times, &layout.before[1][at], sizeof five_times);
    CHECK(five_times == 16 * once);
  }
}

TEST_CASE("the fast path rounds to bfloat16 as the type does") {
  using Limits = std::numeric_limits<float>;
  for (const float value :
       {-0.F, 1.00390625F, 1.01171875F, Limits::max(), -Limits::infinity(), Limits::denorm_min()})
    CHECK(tutti::detail::nccl::bits_of<DType::bfloat16>(HostBlock{}, value) == tutti::bfloat16{value}.bits);
  CHECK(tutti::detail::nccl::bits_of<DType::bfloat16>(HostBlock{}, std::bit_cast<float>(0x7FFF'FFFF)) ==
        0x7FFF);
}

TEST_CASE("the fast path's average of finite values is finite") {
  fast_path::KernelArgs args{};
  args.plan.averages = true;
  args.comm.ranks = 4;
  const std::uint32_t large = tutti::bfloat16{1e38F}.bits;
  fast_path::Pack packs[fast_path::max_ranks]{};
  for (fast_path::Pack& pack : packs) pack = {{large << 16 | large, 0x7F7F'0001, 0xFF80'3F80, 0x7F7F'0000}};
  const fast_path::Pack average = fast_path::sum_of<DType::bfloat16>(HostBlock{}, args, packs);
  CHECK(std::ranges::equal(average.words, packs[0].words));
  CHECK(fast_path::sum_of<DType::float32>(HostBlock{}, args, packs).words[3] == packs[0].words[3]);
}

TEST_CASE("a kernel that fails has failed its communicator by the time that it ends, and written nothing") {
  CaseMemory layout{{.counts = {50}}, 3, 1};
  const std::vector<Bytes> untouched = layout.before;
  const auto run_on = [&](Machine& machine, std::size_t ranks) {
    Machine::on_ranks(ranks,
                      [&](std::size_t rank) { launch(machine.args(rank, layout, layout.before[rank])); });
  };

  SECTION("for a missing rank") {
    Machine machine{3, 0, 50ms};
    run_on(machine, 1);
    support::check_throws<tutti::TimeoutError>([&] { machine.ranks[0].check(); },
                                               {"of communicator \"test\"", "did not arrive within 50 ms"});
    CHECK(machine.ranks[0].status.errors[0] == 0);

    Machine pair{2, 0, 50ms};
    CaseMemory small{{.counts = {1}}, 2, 1};
    launch(pair.args(0, small, small.before[0]));
    support::check_throws<tutti::TimeoutError>([&] { pair.ranks[0].check(); }, {"rank 1 of"});
  }
  SECTION("for ranks that disagree") {
    Machine machine{3, 0};
    const CaseMemory other{{.reduction = tutti::avg, .counts = {50}}, 3, 1};
    Machine::on_ranks(3, [&](std::size_t rank) {
      launch(machine.args(rank, rank == 2 ? other : layout, layout.before[rank]));
    });
    support::check_throws<tutti::MismatchError>([&] { machine.ranks[0].check(); }, {"rank 2 and rank 0"});
  }
  SECTION("for a launch beside another") {
    Machine machine{3, 0};
    for (fast_path::Channel& channel : machine.ranks[0].channels().channels) channel.state = 1;
    run_on(machine, 1);
    support::check_throws<tutti::MismatchError>([&] { machine.ranks[0].check(); }, {"two calls", "at once"});
  }
  SECTION("for a failure that the host has seen, and later launches signal nothing") {
    Machine machine{3, 0};
    machine.ranks[0].fail({tutti::detail::ErrorKind::peer, "rank 2 died"});
    run_on(machine, 1);
    CHECK(!failure_in(machine.ranks[0].status, machine.ranks[0].info()));
    run_on(machine, 1);
    CHECK(machine.ranks[1].channels().channels[0].flags[1][0] == 0);
  }
  CHECK((layout.before == untouched));
}

TEST_CASE("the fast path leaves calls to NCCL by size, dtype and reduction") {
  constexpr std::size_t most = 4 << 20;
  const auto algorithm = [](const std::vector<Op>& ops, int ranks) {
    const auto count = static_cast<std::uint32_t>(ranks);
    return fast_path::make_plan(ops, {count, 32, 512, most, fast_path::default_two_shot_bytes(ranks)})
        .algorithm;
  };
  const auto sum_of = [](std::size_t bytes) {
    return call_of(Kind::all_reduce, DType::bfloat16, bytes, bytes);
  };
  CHECK(algorithm({sum_of(most)}, 2) == Algorithm::one_shot);
  CHECK(algorithm({sum_of((512 << 10) - 2)}, 4) == Algorithm::one_shot);
  CHECK(algorithm({sum_of(512 << 10)}, 4) == Algorithm::two_shot);
  CHECK(algorithm({sum_of((256 << 10) - 2)}, 8) == Algorithm::one_shot);
  CHECK(algorithm({sum_of(128 << 10), sum_of(128 << 10)}, 8) == Algorithm::two_shot);
  CHECK(algorithm({call_of(Kind::all_gather, DType::int64, most / 2, most)}, 2) == Algorithm::all_gather);
  for (const std::vector<Op>& ops : {std::vector{sum_of(0)},
                                     {sum_of(most + 2)},
                                     {sum_of(most), sum_of(2)},
                                     {sum_of((std::size_t{1} << 32) + 2)},
                                     std::vector(65, sum_of(2)),
                                     {sum_of(8), call_of(Kind::all_reduce, DType::float32, 8, 8)},
                                     {sum_of(8), call_of(Kind::all_reduce, DType::int32, 8, 8)},
                                     {call_of(Kind::all_gather, DType::int64, most, 2 * most)},
                                     {call_of(Kind::all_reduce, DType::int32, 8, 8)},
                                     {call_of(Kind::reduce, DType::float32, 8, 8)},
                                     {call_of(Kind::all_to_all, DType::float32, 8, 8)},
                                     std::vector(2, call_of(Kind::all_gather, DType::float32, 8, 16)),
                                     {call_of(Kind::all_reduce, DType::float64, 8, 8)},
                                     {call_of(Kind::reduce_scatter, DType::float32, 8, 4, tutti::max)}}) {
    CHECK(algorithm(ops, 2) == Algorithm::nccl);
  }
}

TEST_CASE("a block's share of any call fits its staging buffer") {
  std::mt19937 random{7};
  for (int repeat = 0; repeat < 2000; ++repeat) {
    const auto from_one_to = [&](std::uint32_t most) {
      return 1 + static_cast<std::uint32_t>(random() % most);
    };
    const std::uint32_t ranks = 1 + from_one_to(7);
    const std::size_t tensors = from_one_to(64);
    const std::size_t part = std::size_t{2} * from_one_to(1U << from_one_to(20));
    const std::vector list(tensors, call_of(Kind::all_reduce, DType::float16, part, part));
    fast_path::KernelConfig config{ranks, from_one_to(32), 512, part * tensors, 0};
    const fast_path::Plan sums = fast_path::make_plan(list, config);
    bool fits = sums.blocks * sums.packs_per_block * 16 >= config.max_bytes &&
                sums.packs_per_block <= config.staging_packs();
    config.max_bytes = part * ranks;
    const fast_path::Plan cut = fast_path::make_plan(
        std::vector{call_of(Kind::reduce_scatter, DType::float16, part * ranks, part)}, config);
    fits = fits && cut.blocks * cut.packs_per_block * 16 >= part &&
           cut.packs_per_block * ranks <= config.staging_packs();
    if (!fits) FAIL(tensors << " tensors of " << part << " bytes on " << ranks << " ranks");
  }
  SUCCEED();
}

TEST_CASE("the fast path leaves calls to NCCL by topology") {
  const auto gpus_with = [](std::size_t ranks, PathType from_last_to_first) {
    std::vector<fast_path::GpuTopology> gpus(ranks, {.multiprocessors = 132});
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      std::fill_n(gpus[rank].paths, ranks, PathType::nvlink);
      gpus[rank].paths[rank] = PathType::same_gpu;
    }
    gpus.back().paths[0] = from_last_to_first;
    return gpus;
  };
  CHECK(disabled_reason_for(gpus_with(8, PathType::nvlink), false).empty());
  CHECK(disabled_reason_for(gpus_with(2, PathType::pcie), false).empty());
  CHECK(disabled_reason_for(gpus_with(4, PathType::pcie), false) ==
        "ranks 3 and 0 are not known to be joined by NVLink");
  CHECK(disabled_reason_for(gpus_with(2, PathType::same_gpu), false) == "ranks 1 and 0 share a GPU");
  CHECK(disabled_reason_for(gpus_with(4, PathType::same_gpu), true).empty());
  CHECK(disabled_reason_for(gpus_with(2, PathType::other_machine), true) ==
        "ranks 1 and 0 are on different machines");
  CHECK(disabled_reason_for(gpus_with(2, PathType::none), true) ==
        "ranks 1 and 0 cannot map each other's memory");
  CHECK((!fast_path::disabled_reason_for_size(1).empty() && fast_path::disabled_reason_for_size(8).empty()));
  CHECK(fast_path::disabled_reason_for_size(9) == "it takes 2 to 8 ranks, and the communicator has 9");

  auto gpus = gpus_with(4, PathType::same_gpu);
  CHECK(channel_count(gpus) == 32);
  gpus.back().multiprocessors = 20;
  CHECK(channel_count(gpus) == 10);
  gpus[1].multiprocessors = 0;
  CHECK(disabled_reason_for(gpus, true) == "rank 1 cannot load the kernel or allocate its memory");
}
