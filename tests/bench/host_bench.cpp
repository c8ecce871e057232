// Host beside the MPI that it is linked with. Start it with that MPI's mpirun.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <ctime>
#include <memory>
#include <span>
#include <thread>

#include <mpi.h>
#include <unistd.h>

#include <tutti/tutti.hpp>

#include "harness.hpp"

namespace {

using World = tutti::Communicator<tutti::Host>;

/// MPI has no 16-bit floats.
template <tutti::Reducible T>
MPI_Datatype mpi_type() {
  return std::same_as<T, float> ? MPI_FLOAT : MPI_DATATYPE_NULL;
}

/// `unaligned` buffers start 16 bytes into a page, as a large `std::vector` does.
enum class Buffers { aligned, unaligned, symmetric };

/// The buffers for one size, and each way to call a collective on them.
template <tutti::Reducible T>
class Contenders {
 public:
  enum Who { ours, mpi };

  Contenders(const World& world, std::size_t bytes, Buffers kind = Buffers::aligned)
      : world_{world},
        ranks_{static_cast<std::size_t>(world.size())},
        part_{std::max<std::size_t>(bytes / sizeof(T) / ranks_, 1)},
        count_{std::max<std::size_t>(bytes / sizeof(T), 1)},
        memory_{kind == Buffers::symmetric
                    ? tutti::allocate_symmetric<T>(world, 2 * capacity())
                    : tutti::allocate<T>(world, 2 * capacity() + page_bytes / sizeof(T))},
        in_{memory_.data() + (kind == Buffers::unaligned ? elements_to_unalign(memory_.data()) : 0),
            capacity()},
        out_{in_.data() + capacity(), capacity()},
        pattern_(std::min<std::size_t>(capacity(), 1024), static_cast<T>(world.rank() + 1)) {}

  bench::Runner of(const std::string& collective, Who who) const {
    const auto all = in_.first(count_);
    const auto whole_in = in_.first(part_ * ranks_);
    const auto whole_out = out_.first(part_ * ranks_);
    const auto part_in = in_.first(part_);
    const auto part_out = out_.first(part_);
    const auto count = static_cast<int>(count_);
    const auto part = static_cast<int>(part_);
    MPI_Datatype type = mpi_type<T>();
    std::function<void()> barrier;
    if (world_.size() > ::sysconf(_SC_NPROCESSORS_ONLN)) barrier = [this] { tutti::barrier(world_); };
    const auto either = [&](std::span<T> inputs, auto with_tutti, auto with_mpi, auto verify) {
      const auto rewrite = [=, this] { fill(inputs); };
      return who == ours ? bench::runner(all.size_bytes(), rewrite, with_tutti, verify, barrier)
                         : bench::runner(all.size_bytes(), rewrite, with_mpi, verify, barrier);
    };

    if (collective == "all_reduce") {
      return either(
          all, [=, this] { tutti::all_reduce(world_, all); },
          [=] { MPI_Allreduce(MPI_IN_PLACE, all.data(), count, type, MPI_SUM, MPI_COMM_WORLD); },
          [=, this] { return is_sum(all); });
    }
    if (collective == "reduce_scatter") {
      return either(
          whole_in, [=, this] { tutti::reduce_scatter(world_, whole_in, part_out); },
          [=] {
            MPI_Reduce_scatter_block(whole_in.data(), part_out.data(), part, type, MPI_SUM, MPI_COMM_WORLD);
          },
          [=, this] { return is_sum(part_out); });
    }
    if (collective == "broadcast") {
      return either(
          all, [=, this] { tutti::broadcast(world_, all, 0); },
          [=] { MPI_Bcast(all.data(), count, type, 0, MPI_COMM_WORLD); }, [=] { return is_all(all, 1); });
    }
    if (collective == "send") {  // from each even rank to the next
      const int peer = world_.rank() ^ 1;
      const bool sends = world_.rank() % 2 == 0;
      const bool takes_part = peer < world_.size();
      return either(
          all,
          [=, this] {
            if (takes_part) sends ? tutti::send(world_, all, peer) : tutti::recv(world_, all, peer);
          },
          [=] {
            if (!takes_part) return;
            sends ? MPI_Send(all.data(), count, type, peer, 0, MPI_COMM_WORLD)
                  : MPI_Recv(all.data(), count, type, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
          },
          [=, this] { return is_all(all, world_.rank() / 2 * 2 + 1); });
    }
    if (collective == "all_gather") {
      return either(
          part_in, [=, this] { tutti::all_gather(world_, part_in, whole_out); },
          [=] { MPI_Allgather(part_in.data(), part, type, whole_out.data(), part, type, MPI_COMM_WORLD); },
          [=, this] { return is_in_rank_order(whole_out, part_); });
    }
    return either(
        whole_in, [=, this] { tutti::all_to_all(world_, whole_in, whole_out); },
        [=] { MPI_Alltoall(whole_in.data(), part, type, whole_out.data(), part, type, MPI_COMM_WORLD); },
        [=, this] { return is_in_rank_order(whole_out, part_); });
  }

  /// An all_gather of rows of 1 KiB along the last dimension.
  [[nodiscard]] bench::Runner gather_columns() const {
    const std::size_t row = std::min(1024 / sizeof(T), part_);
    const auto in = in_.first(part_ / row * row);
    const auto out = out_.first(in.size() * ranks_);
    return bench::runner(
        count_ * sizeof(T), [=, this] { fill(in); },
        [=, this] {
          tutti::all_gather(world_, tutti::view(in, {in.size() / row, row}), out, tutti::Dim{-1});
        },
        [=, this] { return is_in_rank_order(out, row); });
  }

  /// All-reduces of each of `pieces` pieces of the buffer: in a Group, in MPI one by one, or flattened by
  /// hand.
  [[nodiscard]] bench::Runner in_pieces(std::size_t pieces, Who who, bool flattened = false) const {
    const std::size_t each = count_ / pieces;
    const auto call = [=, this] {
      if (who == ours) {
        tutti::Group group{world_};
        for (std::size_t at = 0; at < count_; at += each) tutti::all_reduce(group, in_.subspan(at, each));
        return;
      }
      const auto reduce = [](T* data, std::size_t count) {
        MPI_Allreduce(MPI_IN_PLACE, data, static_cast<int>(count), mpi_type<T>(), MPI_SUM, MPI_COMM_WORLD);
      };
      for (std::size_t at = 0; at < count_; at += each) {
        flattened ? static_cast<void>(std::copy_n(&in_[at], each, &out_[at])) : reduce(&in_[at], each);
      }
      if (flattened) reduce(out_.data(), count_);
      for (std::size_t at = 0; flattened && at < count_; at += each) std::copy_n(&out_[at], each, &in_[at]);
    };
    return bench::runner(
        count_ * sizeof(T), [this] { fill(in_.first(count_)); }, call,
        [this] { return is_sum(in_.first(count_)); });
  }

  /// The machine's limit: each rank that has an output copies it once, within its process.
  [[nodiscard]] bench::Runner memcpy(const std::string& collective) const {
    const bool is_one_way = collective == "broadcast" || collective == "send";
    const std::size_t count = is_one_way && world_.rank() == 0 ? 0
                              : collective == "reduce_scatter" ? part_
                                                               : count_;
    return bench::runner(
        count_ * sizeof(T), [=, this] { fill(in_.first(count)); },
        [=, this] { std::copy_n(in_.data(), count, out_.data()); },
        [=, this] { return is_all(out_.first(count), world_.rank() + 1); });
  }

 private:
  static constexpr std::size_t page_bytes = 4096;

  static std::size_t elements_to_unalign(const T* data) {
    return (16 - reinterpret_cast<std::uintptr_t>(data)) % page_bytes / sizeof(T);
  }

  [[nodiscard]] std::size_t capacity() const { return std::max(count_, part_ * ranks_); }

  void fill(std::span<T> values) const {
    for (std::size_t at = 0; at < values.size(); at += pattern_.size()) {
      std::memcpy(&values[at], pattern_.data(), std::min(pattern_.size(), values.size() - at) * sizeof(T));
    }
  }

  static bool is_all(std::span<const T> values, int number) {
    const auto expected = static_cast<T>(number);
    return std::ranges::all_of(values, [&](const T& value) {
      // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the same bits are meant
      return std::memcmp(&value, &expected, sizeof(T)) == 0;
    });
  }
  [[nodiscard]] bool is_sum(std::span<const T> values) const {
    return is_all(values, world_.size() * (world_.size() + 1) / 2);
  }
  [[nodiscard]] bool is_in_rank_order(std::span<const T> values, std::size_t run) const {
    bool right = true;
    for (std::size_t at = 0; at < values.size(); at += run)
      right &= is_all(values.subspan(at, run), static_cast<int>(at / run % ranks_) + 1);
    return right;
  }

  const World& world_;
  std::size_t ranks_, part_, count_;
  tutti::ArrayOn<T, tutti::Host> memory_;
  std::span<T> in_, out_;
  std::vector<T> pattern_;
};

/// The machine's other limit: ranks 0 and 1 hand one cache line back and forth. A call is one way.
bench::Runner cache_line(const World& world) {
  void* own = nullptr;
  void* shared = nullptr;
  MPI_Win window{};
  MPI_Aint bytes = 0;
  int unit = 0;
  MPI_Win_allocate_shared(world.rank() == 0 ? 64 : 0, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &own, &window);
  MPI_Win_shared_query(window, 0, &bytes, &unit, &shared);
  const std::shared_ptr<MPI_Win> owner{new MPI_Win{window}, [](MPI_Win* made) {
                                         MPI_Win_free(made);
                                         delete made;
                                       }};
  const std::atomic_ref<long> count{*static_cast<long*>(shared)};
  count = 0;
  tutti::barrier(world);
  return [owner, count, rank = world.rank(), turn = 0L](int calls) mutable {
    return bench::seconds_for([&] {
             for (const long end = turn + 2L * calls; rank < 2 && turn < end; turn += 2) {
               while (count.load(std::memory_order_acquire) != turn + rank) {
               }
               count.store(turn + rank + 1, std::memory_order_release);
             }
           }) /
           2;
  };
}

/// The processor time that a barrier takes when rank 0 comes 50 ms late.
template <std::invocable Barrier>
bench::Runner late_barrier(const World& world, Barrier barrier) {
  return [=, late = world.rank() == 0](int calls) {
    if (late) std::this_thread::sleep_for(std::chrono::milliseconds{50});
    const std::clock_t start = std::clock();
    barrier();
    return calls * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  };
}

constexpr std::array plain_collectives{"all_reduce", "reduce_scatter", "broadcast",
                                       "all_gather", "all_to_all",     "send"};

/// Races one collective at each size: against MPI, or against float32 in a dtype that MPI lacks.
template <tutti::Reducible T>
void race_sizes(bench::Benchmark<tutti::Host>& benchmark, const World& world, const bench::Choices& choices,
                const std::string& collective, Buffers kind) {
  using Ours = Contenders<T>;
  const bool symmetric = kind == Buffers::symmetric;
  const std::string prefix = symmetric ? "symmetric " : kind == Buffers::unaligned ? "unaligned " : "";
  const bool mpi_can = mpi_type<T>() != MPI_DATATYPE_NULL;
  for (const std::size_t bytes : choices.sizes) {
    const Ours buffers{world, bytes, symmetric ? Buffers::aligned : kind};
    const Ours own_buffers{world, symmetric ? bytes : 0, kind};
    const Contenders<float> floats{world, mpi_can ? 0 : bytes};
    bench::Race race{
        prefix + collective,
        name_of(tutti::dtype_v<T>),
        bytes,
        bench::bus_factor(collective, world.size()),
        (symmetric ? own_buffers : buffers).of(collective, Ours::ours),
        mpi_can ? choices.rival : "tutti on float32",
        mpi_can ? buffers.of(collective, Ours::mpi) : floats.of(collective, Contenders<float>::ours)};
    if (world.size() == 2) race.limit = bytes < 4096 ? cache_line(world) : buffers.memcpy(collective);
    benchmark.run(race);
  }
}

template <tutti::Reducible T>
void race(bench::Benchmark<tutti::Host>& benchmark, const World& world, const bench::Choices& choices,
          const std::string& name) {
  using Ours = Contenders<T>;
  const std::string dtype = name_of(tutti::dtype_v<T>);
  if (name == "waiting") {
    benchmark.run({"CPU in a wait of 50 ms", dtype, 0, 0, late_barrier(world, [&] { tutti::barrier(world); }),
                   choices.rival, late_barrier(world, [] { MPI_Barrier(MPI_COMM_WORLD); })});
  } else if (name == "group") {
    constexpr std::size_t pieces = 256;
    const Ours buffers{world, pieces << 10};
    for (const bool flat : {false, true}) {
      if (mpi_type<T>() == MPI_DATATYPE_NULL) break;
      benchmark.run({flat ? "group vs flattened" : "group vs one by one", dtype, pieces << 10,
                     bench::bus_factor("all_reduce", world.size()), buffers.in_pieces(pieces, Ours::ours),
                     choices.rival, buffers.in_pieces(pieces, Ours::mpi, flat)});
    }
  } else if (name == "last_dim") {
    for (const std::size_t bytes : choices.sizes) {
      const Ours buffers{world, bytes};
      benchmark.run({name, dtype, bytes, bench::bus_factor("all_gather", world.size()),
                     buffers.gather_columns(), "tutti along dimension 0",
                     buffers.of("all_gather", Ours::ours)});
    }
  } else if (name == "symmetric" || name == "unaligned") {
    for (const char* collective : plain_collectives)
      race_sizes<T>(benchmark, world, choices, collective,
                    name == "symmetric" ? Buffers::symmetric : Buffers::unaligned);
  } else {
    race_sizes<T>(benchmark, world, choices, name, Buffers::aligned);
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    std::vector<std::string> cases{plain_collectives.begin(), plain_collectives.end()};
    cases.insert(cases.end(), {"symmetric", "unaligned", "group", "last_dim", "waiting"});
    const bench::Choices choices{argc, argv, cases};
    const World world = tutti::init<tutti::Host>();
    bench::Benchmark benchmark{world, choices};
    for (const std::string& name : choices.collectives) {
      for (const std::string& dtype : choices.dtypes) {
        bench::with_dtype(dtype, [&]<tutti::Reducible T>() { race<T>(benchmark, world, choices, name); });
      }
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
