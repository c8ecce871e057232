#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/memory/array.hpp>
#include <tutti/memory/pool_table.hpp>
#include <tutti/memory/scratch.hpp>

namespace tutti {

/// What the pool holds for one name, dtype and device, and for one rank and stream if `get` was given a
/// target.
struct PoolEntry {
  std::string name;    ///< as given to `get`
  DType dtype;         ///< of its elements
  int device;          ///< 0 in host memory
  bool symmetric;      ///< whether `get_symmetric` made it
  std::size_t blocks;  ///< more than one if a request came while a call or a graph held a block
  std::size_t bytes;   ///< of all its blocks
};

/// The process's pool of scratch memory on a back end. It is safe across threads, and is never destroyed.
template <Backend B>
class [[gnu::visibility("default")]] MemoryBuffer {
 public:
  MemoryBuffer(const MemoryBuffer&) = delete;
  MemoryBuffer& operator=(const MemoryBuffer&) = delete;

  /// The one pool, across shared libraries too.
  static MemoryBuffer& instance() {
    static MemoryBuffer& pool = *new MemoryBuffer;
    return pool;
  }

  /// Uninitialised memory on the target's device, for work on its stream. The same name, dtype, rank and
  /// stream give the same memory if the shape fits, unless a recorded or unwaited call still uses it. A rank
  /// is one on its world and on all communicators made from that. Each graph capture counts as a stream, and
  /// on `Host` and `Mpi` each thread.
  template <Transferable T = bfloat16, OrderedTarget To>
    requires std::same_as<BackendOf<To>, B>
  [[nodiscard]] Scratch<T, B::memory> get(const To& to, std::string_view name, const Shape& shape,
                                          Site site = Site::current()) {
    const auto route = detail::Access::route(to, site);
    const detail::CommState<B>& comm = state_of(route);
    const detail::PoolOwner owner{.rank = comm.local_rank()->id(),
                                  .stream = comm.engine().stream_id(route.stream())};
    return get_block<T>({name, dtype_v<T>, comm.engine().device(), owner}, comm.local_rank(), shape, site);
  }

  /// The same on the current device, with one block for all streams and threads. While several of the
  /// process's ranks use that device, each thread has its own, and if two threads got one block before that,
  /// the second rank to use it gets an ArgumentError. On `Nccl`, so does a call that uses it while another
  /// stream's call on an earlier request has not finished.
  template <Transferable T = bfloat16>
  [[nodiscard]] Scratch<T, B::memory> get(std::string_view name, const Shape& shape,
                                          Site site = Site::current()) {
    if (detail::bytes_for<T>(shape, site) == 0) return hand_out<T>(nullptr, shape);
    const int device = B::Engine::current_device();
    detail::PoolOwner owner;
    // The block from before there were several ranks stays with the thread that had it.
    if (detail::LocalRank<B>::several_on(device) && !table_.asked_last({name, dtype_v<T>, device, owner}))
      owner.stream.thread = Table::thread_key();
    return get_block<T>({name, dtype_v<T>, device, owner}, nullptr, shape, site);
  }

  /// Collective, with one shape on all ranks. The same from `allocate_symmetric`'s memory.
  template <Transferable T = bfloat16>
  [[nodiscard]] Scratch<T, B::memory> get_symmetric(const Communicator<B>& comm, std::string_view name,
                                                    const Shape& shape, Site site = Site::current()) {
    auto& state = detail::state_at(comm, site);
    const std::size_t bytes = detail::bytes_for<T>(shape, site);
    const detail::PoolOwner owner{.communicator = detail::mix(state.info().id, detail::to_size(comm.rank()))};
    const detail::PoolKey key{name, dtype_v<T>, comm.device(), owner};
    return state.collective_step("MemoryBuffer::get_symmetric", site, [&] {
      detail::PoolSlot found = table_.take(key, bytes);
      if (detail::agree_on(state, {bytes, found.serial}, site)) return hand_out<T>(found.block, shape);
      if (bytes == 0) return hand_out<T>(nullptr, shape);
      found = {};
      make_room(key);
      const auto block = make_block(key, detail::allocate_symmetric(state, bytes, site), bytes);
      table_.add(key, block, state.next_salt(), state.shared_from_this());
      return hand_out<T>(block, shape);
    });
  }

  /// What it holds, by name.
  [[nodiscard]] std::vector<PoolEntry> entries() const {
    std::vector<PoolEntry> report;
    table_.for_each([&](const detail::PoolKey& key, const std::vector<detail::PoolSlot>& slots) {
      const auto& [name, dtype, device, owner] = key;
      report.push_back({std::string{name}, dtype, device, owner.communicator != 0, slots.size(), 0});
      for (const detail::PoolSlot& slot : slots) report.back().bytes += slot.block->bytes();
    });
    return report;
  }

  /// The bytes that it holds.
  [[nodiscard]] std::size_t bytes() const { return table_.bytes(); }

  /// Lets go of everything. A block is freed once nothing that tutti has returned or been lent uses it.
  void release() { table_.drop_all(); }

  /// Lets go of one name, of every dtype, device and stream.
  void release(std::string_view name) { table_.drop(name); }

 private:
  using Table = detail::PoolTable<B>;

  MemoryBuffer() = default;

  template <Transferable T>
  Scratch<T, B::memory> get_block(const detail::PoolKey& key, const std::shared_ptr<const void>& lifetime,
                                  const Shape& shape, const Site& site) {
    constexpr const char* what = "MemoryBuffer::get";
    const std::size_t bytes = detail::bytes_for<T>(shape, site);
    return detail::local_step(what, site, [&] {
      if (bytes == 0) return hand_out<T>(nullptr, shape);
      std::shared_ptr<detail::Block> block = table_.take(key, bytes).block;
      if (!block) {
        make_room(key);
        block = make_block(key, detail::allocate_for<B>(what, site, bytes, std::get<int>(key)), bytes);
        table_.add(key, block, 0, lifetime);
      }
      return hand_out<T>(std::move(block), shape);
    });
  }

  /// Before an entry grows, so that it needs no room for both sizes. A graph goes on using the smaller block.
  void make_room(const detail::PoolKey& key) {
    if (std::get<detail::PoolOwner>(key).stream.capture != 0) return;
    table_.drop_unheld(key);
    table_.drop_orphans();
  }

  static std::shared_ptr<detail::Block> make_block(const detail::PoolKey& key, detail::Allocation memory,
                                                   std::size_t bytes) {
    const bool is_for_any_stream = B::memory == Memory::device && std::get<detail::PoolOwner>(key).rank == 0;
    return std::make_shared<detail::Block>(
        std::move(memory), bytes,
        is_for_any_stream ? std::make_unique<detail::StreamHistory>(std::get<0>(key)) : nullptr);
  }

  template <Transferable T>
  static Scratch<T, B::memory> hand_out(std::shared_ptr<detail::Block> block, const Shape& shape) {
    const View<T, B::memory> elements{block ? reinterpret_cast<T*>(block->data()) : nullptr, shape};
    detail::StreamHistory* const history = block ? block->history() : nullptr;
    if (history == nullptr) return {std::move(block), elements};
    history->has_new_request = true;
    ++history->live_requests;
    return {{history, [block](detail::StreamHistory* ended) { --ended->live_requests; }}, elements};
  }

  Table& table_ = Table::instance();
};

}  // namespace tutti
