#pragma once

// Races tutti against a rival in one process: short rounds in turn, and the median of their ratios.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include <tutti/library.hpp>

#include "choices.hpp"

namespace bench {

/// Makes `calls` calls, and returns the seconds that they took on this rank.
using Runner = std::function<double(int calls)>;

struct Race {
  std::string name;
  std::string dtype;
  std::size_t bytes;
  double bus_factor;  ///< bytes on the busiest link for each byte of the buffer, as nccl-tests counts them
  Runner tutti;
  std::string rival_name;
  Runner rival;
  Runner fast_path{};  ///< a third contender, if there is one
  Runner limit{};      ///< the least that the machine must do for the call, if that is known
};

inline double bus_factor(const std::string& collective, int ranks) {
  const double others = (ranks - 1.0) / ranks;
  return collective == "all_reduce"                          ? 2 * others
         : collective == "broadcast" || collective == "send" ? 1
                                                             : others;
}

template <std::invocable Action>
double seconds_for(Action&& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

/// Rewrites the inputs before each call, as a real program does, and checks the last result. Small calls are
/// too short to time one by one, so there the rewriting counts, for both contenders.
///
/// Where ranks share cores, one that does not wait for the others would miss their time. There `barrier` is
/// set, and the time runs from one barrier to the next, with the rewriting.
template <std::invocable Rewrite, std::invocable Call, std::predicate Verify>
Runner runner(std::size_t bytes, Rewrite rewrite, Call call, Verify verify,
              const std::function<void()>& barrier = {}) {
  return [=](int calls) {
    double seconds = 0;
    const bool times_each = bytes >= 4096 && !barrier;
    if (barrier) barrier();
    if (!times_each) {
      seconds = seconds_for([&] {
        for (int i = 0; i < calls; ++i) {
          rewrite();
          call();
        }
        if (barrier) barrier();
      });
    }
    for (int i = 0; times_each && i < calls; ++i) {
      rewrite();
      seconds += seconds_for(call);
    }
    if (barrier) barrier();  // or checking would take the core from a rank that is still timing
    if (!verify()) throw std::runtime_error{"a result is wrong"};
    return seconds;
  };
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Calls `action<T>()` with the type of one of Choices' dtypes.
template <std::copy_constructible Action>
void with_dtype(const std::string& dtype, Action action) {
  if (dtype == "float32") action.template operator()<float>();
  if (dtype == "bfloat16") action.template operator()<tutti::bfloat16>();
  if (dtype == "float16") action.template operator()<tutti::float16>();
}

/// Runs races on all ranks. Rank 0 prints each row as it is done.
template <tutti::Backend B>
class Benchmark {
 public:
  Benchmark(const tutti::Communicator<B>& world, const Choices& choices) : world_{world}, choices_{choices} {
    if (world.rank() != 0) return;
    if (!choices.csv.empty()) csv_.open(choices.csv, std::ios::app);
    if (!csv_) throw std::runtime_error{"cannot write " + choices.csv};
    if (csv_.tellp() == 0)
      csv_ << "case,dtype,ranks,bytes,tutti_us,bus_gb_s,rival,rival_us,ratio,fast_us,fast_ratio,limit_us\n";
    std::printf("%-25s %-9s %5s %10s %11s %9s  %-24s %11s %6s%s\n", "case", "dtype", "ranks", "bytes",
                "tutti us", "bus GB/s", "rival", "rival us", "ratio",
                B::memory == tutti::Memory::host ? "    limit us" : " fast path us  ratio");
  }

  void run(const Race& race) {
    constexpr double seconds_per_round = 0.004;
    per_call(race.tutti, 2);
    per_call(race.rival, 2);
    const double slower = std::max(per_call(race.tutti, 3), per_call(race.rival, 3));
    const int calls = static_cast<int>(std::clamp(seconds_per_round / slower, 1.0, 5000.0));

    Results ours, fast;
    std::vector<double> theirs, limits;
    for (int round = 0; round < choices_.rounds; ++round) {
      const double own = per_call(race.tutti, calls);
      theirs.push_back(per_call(race.rival, calls));
      ours.add(own, theirs.back());
      if (race.fast_path) fast.add(per_call(race.fast_path, calls), theirs.back());
      if (race.limit) limits.push_back(per_call(race.limit, calls));
    }
    if (world_.rank() == 0)
      report(race, ours, median(theirs) * 1e6, fast, race.limit ? median(limits) * 1e6 : 0);
  }

 private:
  struct Results {
    std::vector<double> microseconds, ratios;

    void add(double seconds, double rivals_seconds) {
      microseconds.push_back(seconds * 1e6);
      ratios.push_back(rivals_seconds / seconds);
    }
  };

  /// The slowest rank's seconds for one call.
  double per_call(const Runner& runner, int calls) const {
    runner(1);               // brings this contender's memory into the cache
    tutti::barrier(world_);  // or the first call would wait for the rank that verified that one last
    return tutti::all_reduce_value(world_, runner(calls), tutti::max) / calls;
  }

  void report(const Race& race, const Results& ours, double theirs, const Results& fast, double limit) {
    const double time = median(ours.microseconds);
    const double ratio = median(ours.ratios);
    const double bus = static_cast<double>(race.bytes) * race.bus_factor / time / 1e3;
    std::printf("%-25s %-9s %5d %10zu %11.2f %9.2f  %-24s %11.2f %6.2f", race.name.c_str(),
                race.dtype.c_str(), world_.size(), race.bytes, time, bus, race.rival_name.c_str(), theirs,
                ratio);
    csv_ << race.name << ',' << race.dtype << ',' << world_.size() << ',' << race.bytes << ',' << time << ','
         << bus << ',' << race.rival_name << ',' << theirs << ',' << ratio << ',';
    if (race.fast_path) {
      std::printf(" %12.2f %6.2f", median(fast.microseconds), median(fast.ratios));
      csv_ << median(fast.microseconds) << ',' << median(fast.ratios) << ',';
    } else {
      csv_ << ",,";
    }
    if (race.limit) {
      std::printf(" %11.2f", limit);
      csv_ << limit;
    }
    csv_ << '\n';
    std::printf("\n");
    std::fflush(stdout);
    csv_.flush();  // a run that is cut short keeps its rows
  }

  const tutti::Communicator<B>& world_;
  const Choices& choices_;
  std::ofstream csv_;
};

}  // namespace bench
