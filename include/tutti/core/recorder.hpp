#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>

#include <tutti/core/failure_texts.hpp>
#include <tutti/core/signature.hpp>

namespace tutti::detail {

/// The flight recorder: one rank's last calls on one communicator. The rank writes and anyone reads,
/// from another process too, so it holds text in place of pointers and every word is atomic.
/// Zeroed memory is an empty recorder.
template <std::uint64_t Capacity>
  requires(Capacity > 0)
class BasicRecorder {
 public:
  static constexpr std::uint64_t capacity = Capacity;

  [[gnu::always_inline]] void record(const Signature& signature, const Site& site) {
    const std::uint64_t index = calls_.load(relaxed);
    const std::uint64_t number = collectives() + (is_transfer(signature.kind()) ? 0 : 1);
    Entry& entry = entries_[index % capacity];
    entry.number.store(number, relaxed);
    entry.call.store(signature.call, relaxed);
    entry.bytes.store(signature.bytes, relaxed);
    entry.shape.store(signature.shape, relaxed);
    entry.line.store(site.line(), relaxed);
    if (entry.copied_from != site.file_name()) [[unlikely]]
      copy_file_name(entry, site);
    collectives_.store(number, std::memory_order_release);
    calls_.store(index + 1, std::memory_order_release);
  }

  /// How many collectives the rank has begun. They number the calls; sends and receives do not count.
  [[nodiscard]] std::uint64_t collectives() const { return collectives_.load(std::memory_order_acquire); }

  /// The latest call and its site.
  [[nodiscard]] std::string last() const {
    const std::uint64_t calls = calls_.load(std::memory_order_acquire);
    return calls == 0 ? "none" : describe_entry(entries_[(calls - 1) % capacity]);
  }

  /// Collective `number` and its site, or `unrecorded` if later calls have taken its place.
  [[nodiscard, gnu::cold]] std::string collective(std::uint64_t number,
                                                  std::string unrecorded = "has gone on") const {
    if (collectives() < number) return failures::call_not_made;
    for (const Entry& entry : entries_) {
      if (entry.number.load(relaxed) == number && !is_transfer(entry.signature().kind()))
        return describe_entry(entry);
    }
    return unrecorded;
  }

  /// The call with this signature, and the site of the latest such call if it is still on record.
  [[nodiscard]] std::string find(const Signature& signature) const {
    const std::uint64_t calls = calls_.load(std::memory_order_acquire);
    for (std::uint64_t age = 1; age <= calls && age <= capacity; ++age) {
      const Entry& entry = entries_[(calls - age) % capacity];
      if (entry.signature() == signature) return describe_entry(entry);
    }
    return describe(signature);
  }

  /// The last few calls, oldest first, each on a line of its own.
  [[nodiscard, gnu::cold]] std::string history() const {
    constexpr std::uint64_t quoted_calls = 4;
    const std::uint64_t calls = calls_.load(std::memory_order_acquire);
    std::string out;
    for (std::uint64_t index = calls > quoted_calls ? calls - quoted_calls : 0; index < calls; ++index) {
      append(out, {"\n    ", describe_entry(entries_[index % capacity])});
    }
    return out;
  }

 private:
  using Word = std::atomic<std::uint64_t>;
  static constexpr auto relaxed = std::memory_order_relaxed;
  static constexpr std::size_t name_words = 10;

  struct Entry {
    Word number, call, bytes, shape, line;
    const char* copied_from;  // only the writer reads it, to skip a name that is already in `file`
    Word file[name_words];

    [[nodiscard]] Signature signature() const {
      return {call.load(relaxed), bytes.load(relaxed), shape.load(relaxed)};
    }
  };

  [[gnu::noinline]] static void copy_file_name(Entry& entry, Site site) {
    std::uint64_t words[name_words]{};
    const char* name = file_of(site);
    std::memcpy(words, name, strnlen(name, sizeof words));
    for (std::size_t i = 0; i < name_words; ++i) entry.file[i].store(words[i], relaxed);
    entry.copied_from = site.file_name();
  }

  [[gnu::cold]] static std::string describe_entry(const Entry& entry) {
    std::uint64_t words[name_words + 1]{};
    for (std::size_t i = 0; i < name_words; ++i) words[i] = entry.file[i].load(relaxed);
    return text({describe(entry.signature()), " at ", reinterpret_cast<const char*>(words), ":",
                 entry.line.load(relaxed)});
  }

  Word calls_{};
  Word collectives_{};
  Entry entries_[capacity]{};
};

using Recorder = BasicRecorder<16>;

}  // namespace tutti::detail
