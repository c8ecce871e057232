#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/core/signature.hpp>

namespace tutti::detail::mpi {

/// The most data in one message of a large call. It stays in the cache between its copies, and MPI's `int`
/// counts it.
inline constexpr std::size_t max_chunk_bytes = std::size_t{256} << 10;

/// What precedes the data of a call, so that ranks that disagree find out before they use a byte.
struct MessageHeader {
  Signature signature{};
  std::uint32_t line = 0;  ///< 0 if there has been no call
  char file[68]{};

  MessageHeader() = default;
  MessageHeader(const Op& op, int ranks) : signature{op, ranks}, line{op.site.line()} {
    std::string_view{file_of(op.site)}.copy(file, sizeof file - 1);
  }

  /// The call and its site.
  [[nodiscard]] std::string call() const {
    return text({describe(signature), " at ", static_cast<const char*>(file), ":", line});
  }
};

/// The buffer of one MPI message. MPI cannot take back a send or a matched receive, so it never gets the
/// user's buffers, which may be freed once a call has thrown.
struct Message {
  std::unique_ptr<std::byte[]> memory;
  std::size_t size_class = 0;  ///< it has room for a header and 2 to this power bytes
  std::size_t bytes = 0;
  int references = 0;
  bool is_arriving = false;
  Message* next = nullptr;  ///< in a RecvQueue, or among the pool's free messages

  /// A call's message is a header and data.
  [[nodiscard]] MessageHeader header() const {
    MessageHeader header;
    std::memcpy(&header, memory.get(), sizeof header);
    return header;
  }
  void set_header(const MessageHeader& header) const { std::memcpy(memory.get(), &header, sizeof header); }
  [[nodiscard]] std::byte* data() const { return memory.get() + sizeof(MessageHeader); }
  [[nodiscard]] std::size_t data_bytes() const { return bytes - sizeof(MessageHeader); }

  /// Any other message has no header.
  [[nodiscard]] std::string_view contents() const {
    return {reinterpret_cast<const char*>(memory.get()), bytes};
  }
};

/// Owns messages, and reuses those without references.
class MessagePool {
 public:
  /// With one reference.
  Message* acquire(std::size_t bytes) {
    constexpr std::size_t least_data = 256;
    const std::size_t size_class =
        std::bit_width(std::max(bytes, sizeof(MessageHeader) + least_data) - sizeof(MessageHeader) - 1);
    if (free_[size_class] == nullptr) [[unlikely]]
      grow(size_class);
    Message* message = std::exchange(free_[size_class], free_[size_class]->next);
    message->bytes = bytes;
    message->references = 1;
    return message;
  }

  void release(Message* message) {
    if (--message->references == 0) message->next = std::exchange(free_[message->size_class], message);
  }

 private:
  void grow(std::size_t size_class) {
    auto memory =
        std::make_unique_for_overwrite<std::byte[]>(sizeof(MessageHeader) + (std::size_t{1} << size_class));
    free_[size_class] =
        all_.emplace_back(std::make_unique<Message>(Message{std::move(memory), size_class})).get();
  }

  std::vector<std::unique_ptr<Message>> all_;
  std::array<Message*, 32> free_{};  // by size class
};

/// The messages with one tag from one rank, in the order in which it sent them. It is linked through the
/// messages because a std::deque allocates in the steady state, and even while it is empty.
class RecvQueue {
 public:
  [[nodiscard]] bool empty() const { return first_ == nullptr; }

  /// Whether all of the first message has arrived.
  [[nodiscard]] bool is_ready() const { return !empty() && !first_->is_arriving; }
  Message* pop() { return std::exchange(first_, first_->next); }

  void push(Message* message) {
    message->next = nullptr;
    (empty() ? first_ : last_->next) = message;
    last_ = message;
  }

 private:
  Message* first_ = nullptr;
  Message* last_ = nullptr;
};

}  // namespace tutti::detail::mpi
