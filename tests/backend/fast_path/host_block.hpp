#pragma once

// tutti's kernels on the host, with a thread for each thread of each block.

#include <atomic>
#include <barrier>
#include <bit>
#include <chrono>
#include <thread>
#include <vector>

#include <tutti/backend/nccl/fast_path/kernel_body.hpp>
#include <tutti/core/deadline.hpp>

namespace host_kernel {

namespace fast_path = tutti::detail::fast_path;
using namespace std::chrono_literals;

inline constexpr std::uint32_t threads_per_block = 2;

struct BlockState {
  explicit BlockState(std::uint32_t threads = threads_per_block)
      : barrier{threads}, votes(threads), words(threads) {}

  std::barrier<> barrier;
  std::vector<std::atomic<bool>> votes;
  std::vector<std::uint64_t> words;
  std::uint64_t first = 0;
};

struct HostBlock {
  BlockState* state;
  std::uint32_t block;
  std::uint32_t own;

  [[nodiscard]] std::uint32_t index() const { return block; }
  [[nodiscard]] std::uint32_t thread() const { return own; }
  [[nodiscard]] std::uint32_t threads() const { return static_cast<std::uint32_t>(state->words.size()); }
  void sync() const { state->barrier.arrive_and_wait(); }
  [[nodiscard]] std::uint64_t* shared_words() const { return state->words.data(); }

  [[nodiscard]] bool all(bool vote) const {
    state->votes[own] = vote;
    state->barrier.arrive_and_wait();
    for (const auto& other : state->votes) vote = vote && other;
    state->barrier.arrive_and_wait();
    return vote;
  }

  [[nodiscard]] std::uint64_t broadcast(std::uint64_t value) const {
    if (own == 0) state->first = value;
    state->barrier.arrive_and_wait();
    return state->first;
  }

  using Word = std::atomic_ref<std::uint64_t>;
  static std::uint64_t load(std::uint64_t* word) { return Word{*word}.load(std::memory_order_relaxed); }
  static std::uint64_t acquire(std::uint64_t* word) { return Word{*word}.load(std::memory_order_acquire); }
  static void store(std::uint64_t* word, std::uint64_t to) {
    Word{*word}.store(to, std::memory_order_relaxed);
  }
  static void release(std::uint64_t* word, std::uint64_t to) {
    Word{*word}.store(to, std::memory_order_release);
  }
  static std::uint64_t fetch_or(std::uint64_t* word, std::uint64_t bits) {
    return Word{*word}.fetch_or(bits, std::memory_order_relaxed);
  }
  static std::uint64_t nanoseconds() {
    return static_cast<std::uint64_t>(tutti::detail::Clock::now().time_since_epoch() / 1ns);
  }
  static void pause() { std::this_thread::sleep_for(100us); }

  static float add(float left, float right) { return left + right; }
  static float multiply(float left, float right) { return left * right; }
  static float divide(float left, float right) { return left / right; }
  static float from_float16(std::uint16_t bits) { return std::bit_cast<tutti::float16>(bits); }
  static std::uint16_t to_float16(float value) { return tutti::float16{value}.bits; }
};

/// Returns when all blocks have ended, as the next launch on a stream would start.
inline void launch(const fast_path::KernelArgs& args, const tutti::detail::RowKernel auto&... epilogue) {
  std::vector<BlockState> states(args.plan.blocks);
  std::vector<std::jthread> threads;
  for (std::uint32_t at = 0; at < args.plan.blocks * threads_per_block; ++at) {
    const HostBlock block{&states[at / threads_per_block], at / threads_per_block, at % threads_per_block};
    threads.emplace_back([&, block] { fast_path::KernelBody<HostBlock>{block, args}.run(epilogue...); });
  }
}

}  // namespace host_kernel
