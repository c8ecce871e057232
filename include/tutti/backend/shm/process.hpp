#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include <fcntl.h>
#include <sched.h>

#include <tutti/os/descriptor.hpp>

// What one process can learn about another: whether it runs, and on which cores.
namespace tutti::detail::shm {

struct Vitals {
  enum class State { running, stopped, dead };
  State state = State::running;
  std::uint64_t born = 0;  ///< tells a process from a later one with its id
};

[[gnu::cold]] inline Vitals vitals_of(int process) {
  const Descriptor file{::open(text({"/proc/", process, "/stat"}).c_str(), O_RDONLY | O_CLOEXEC)};
  char line[1024]{};
  if (!file || ::read(file.get(), line, sizeof line - 1) < 0) {
    return {errno == ENOENT || errno == ESRCH ? Vitals::State::dead : Vitals::State::running};
  }
  const char* field = std::strrchr(line, ')');  // the second field, the program's name, may hold anything
  if (field == nullptr || field[1] == '\0') return {};
  const char state = field[2];
  const auto number_after = [&field](int fields) {
    for (; fields > 0 && field != nullptr; --fields) field = std::strchr(field + 1, ' ');
    return field == nullptr ? 0 : std::strtoull(field, nullptr, 10);
  };
  const auto threads = number_after(18);
  const auto start_time = number_after(2);
  // A process whose first thread has ended shows as a zombie while its other threads run on.
  return {(state == 'Z' && threads <= 1) || state == 'X' ? Vitals::State::dead
          : state == 'T' || state == 't'                 ? Vitals::State::stopped
                                                         : Vitals::State::running,
          start_time};
}

/// The cores that some processes may run on, between them. Zeroed memory is the empty set.
class Cores {
 public:
  void add_own() {
    std::uint64_t own[words]{};
    ::sched_getaffinity(0, sizeof own, reinterpret_cast<cpu_set_t*>(own));
    for (std::size_t word = 0; word < words; ++word) bits_[word].fetch_or(own[word]);
  }

  [[nodiscard]] int count() const {
    int cores = 0;
    for (const auto& word : bits_) cores += std::popcount(word.load());
    return cores;
  }

 private:
  static constexpr std::size_t words = 64;
  std::atomic<std::uint64_t> bits_[words];
};

/// Tells the processor that this is a spin loop.
inline void relax() {
#if defined(__x86_64__)
  asm volatile("pause");
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace tutti::detail::shm
