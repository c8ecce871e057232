#include "communicator.hpp"

#include <algorithm>
#include <array>
#include <concepts>
#include <cstring>
#include <string_view>
#include <utility>

#include <tutti/tutti.hpp>

namespace tutti_torch {
namespace {

using Comm = tutti::Communicator<tutti::Host>;

/// A line of this file would tell a user nothing.
constexpr tutti::Site no_site{};

/// Removes each part of `text` from `first` to `last`.
void erase_all(std::string& text, std::string_view first, std::string_view last = {}) {
  for (std::size_t at = text.find(first); at != std::string::npos; at = text.find(first, at))
    text.erase(at, text.find(last, at + first.size()) + last.size() - at);
}

/// Each group is a world of its own to tutti, so the world ranks in its messages are replaced.
template <std::invocable Call>
auto translating_errors(const GroupInfo& info, Call call) {
  try {
    return call();
  } catch (const tutti::Error& error) {
    std::string message = error.what();
    erase_all(message, " at :0");
    erase_all(message, " (world rank", ")");
    for (const char* own_call : {"\n  in check,", "\n  in probe,"})
      message.resize(std::min(message.size(), message.find(own_call)));
    if (!info.global_ranks.empty()) {
      message += "\n  These are ranks of the process group, whose global ranks are";
      for (const std::int64_t rank : info.global_ranks) message += " " + std::to_string(rank);
    }
    if (dynamic_cast<const tutti::TimeoutError*>(&error) != nullptr)
      message += "\n  init_process_group and new_group take a timeout for ranks that may be later than this";
    throw GroupError{message};
  }
}

template <class Visitor>
concept ElementVisitor = std::invocable<Visitor, float>;

/// Calls `visitor` with a value of the dtype, which is not `opaque`.
template <ElementVisitor Visitor>
void visit_reducible(DType dtype, Visitor visitor) {
  switch (dtype) {
    case DType::int8: return visitor(std::int8_t{});
    case DType::uint8: return visitor(std::uint8_t{});
    case DType::int32: return visitor(std::int32_t{});
    case DType::uint32: return visitor(std::uint32_t{});
    case DType::int64: return visitor(std::int64_t{});
    case DType::uint64: return visitor(std::uint64_t{});
    case DType::float16: return visitor(tutti::float16{});
    case DType::float32: return visitor(float{});
    case DType::float64: return visitor(double{});
    case DType::bfloat16: return visitor(tutti::bfloat16{});
    case DType::float8_e4m3: return visitor(tutti::float8_e4m3{});
    case DType::float8_e5m2: return visitor(tutti::float8_e5m2{});
    case DType::opaque: throw GroupError{"tutti cannot reduce this dtype"};
  }
}

template <ElementVisitor Visitor>
void visit(DType dtype, Visitor visitor) {
  dtype == DType::opaque ? visitor(std::byte{}) : visit_reducible(dtype, visitor);
}

template <tutti::Transferable T>
std::span<T> as(Buffer buffer) {
  return {reinterpret_cast<T*>(buffer.data), buffer.bytes / sizeof(T)};
}

std::vector<std::int64_t> in_elements(Communicator::Counts bytes, std::size_t element_bytes) {
  std::vector<std::int64_t> counts;
  for (const std::int64_t count : bytes) counts.push_back(count / static_cast<std::int64_t>(element_bytes));
  return counts;
}

bool is_bitwise(Reduction reduction) { return reduction >= Reduction::bit_and; }

tutti::Reduction arithmetic(Reduction reduction) {
  constexpr std::array reductions{tutti::sum, tutti::avg, tutti::prod, tutti::min, tutti::max};
  return reductions.at(static_cast<std::size_t>(reduction));
}

void combine_bits(std::span<std::byte> result, const std::byte* other, Reduction reduction) {
  const auto combine = [&](auto operation) {
    std::transform(result.begin(), result.end(), other, result.begin(), operation);
  };
  if (reduction == Reduction::bit_and) combine(std::bit_and{});
  if (reduction == Reduction::bit_or) combine(std::bit_or{});
  if (reduction == Reduction::bit_xor) combine(std::bit_xor{});
}

/// tutti has no bitwise reductions, so the ranks gather `in`, a chunk at a time, and each combines the range
/// that starts at `offset` into its `out`, which may be that range.
void reduce_bits(Communicator& comm, const std::string& call, Buffer in, std::size_t offset, Buffer out,
                 Reduction reduction) {
  constexpr std::array names{"BAND", "BOR", "BXOR"};
  constexpr std::size_t chunk_bytes = std::size_t{64} << 10;
  const auto ranks = static_cast<std::size_t>(comm.info().size);
  comm.expect_same_call(call + " " + names.at(static_cast<std::size_t>(reduction) - 5) + " of " +
                        std::to_string(in.bytes) + " bytes");
  std::vector<std::byte> gathered(std::min(in.bytes, chunk_bytes) * ranks);
  for (std::size_t start = 0; start < in.bytes; start += chunk_bytes) {
    const std::size_t bytes = std::min(chunk_bytes, in.bytes - start);
    comm.all_gather({in.data + start, bytes}, {gathered.data(), bytes * ranks});
    const std::size_t first = std::max(start, offset), last = std::min(start + bytes, offset + out.bytes);
    if (first >= last) continue;
    const std::span result{out.data + (first - offset), last - first};
    const std::byte* source = gathered.data() + (first - start);
    std::memcpy(result.data(), source, result.size());
    for (std::size_t rank = 1; rank < ranks; ++rank) combine_bits(result, source + rank * bytes, reduction);
  }
}

}  // namespace

struct Communicator::Comms {
  Comm collectives;
  // The order check would make each send wait for its recv.
  Comm messages = collectives.split(0, 0, {.name = collectives.name(), .check = false}, no_site);
};

Communicator::Communicator(GroupInfo info, const Store& store, Milliseconds timeout)
    : info_{std::move(info)} {
  const tutti::Options options{
      .timeout = timeout, .name = info_.name, .rank = info_.rank, .size = info_.size};
  comms_ = translating_errors(info_, [&] {
    return std::make_unique<Comms>(Comms{tutti::init<tutti::Host>(store, options, no_site)});
  });
}

Communicator::~Communicator() = default;

void Communicator::run(const WaitOptions& options, const std::function<void(Communicator&)>& calls) {
  const tutti::WaitScope scope{options.timeout, options.poll};
  translating_errors(info_, [&] { calls(*this); });
}

void Communicator::all_reduce(Buffer buffer, Reduction reduction) {
  if (is_bitwise(reduction)) return reduce_bits(*this, "all_reduce", buffer, 0, buffer, reduction);
  visit_reducible(buffer.dtype, [&]<tutti::Reducible T>(T) {
    tutti::all_reduce(comms_->collectives, as<T>(buffer), arithmetic(reduction), no_site);
  });
}

void Communicator::reduce(Buffer buffer, int root, Reduction reduction) {
  if (is_bitwise(reduction)) {
    return reduce_bits(*this, "reduce to rank " + std::to_string(root), buffer, 0,
                       root == info_.rank ? buffer : Buffer{}, reduction);
  }
  visit_reducible(buffer.dtype, [&]<tutti::Reducible T>(T) {
    tutti::reduce(comms_->collectives, as<T>(buffer), root, arithmetic(reduction), no_site);
  });
}

void Communicator::reduce_scatter(Buffer in, Buffer out, Reduction reduction) {
  if (is_bitwise(reduction))
    return reduce_bits(*this, "reduce_scatter", in, out.bytes * static_cast<std::size_t>(info_.rank), out,
                       reduction);
  visit_reducible(in.dtype, [&]<tutti::Reducible T>(T) {
    tutti::reduce_scatter(comms_->collectives, as<T>(in), as<T>(out), arithmetic(reduction), no_site);
  });
}

void Communicator::reduce_scatter_v(Buffer in, Buffer out, Counts counts, Reduction reduction) {
  if (is_bitwise(reduction)) {
    std::size_t offset = 0;
    for (const std::int64_t count : counts.first(static_cast<std::size_t>(info_.rank)))
      offset += static_cast<std::size_t>(count);
    return reduce_bits(*this, "reduce_scatter_v", in, offset, out, reduction);
  }
  visit_reducible(in.dtype, [&]<tutti::Reducible T>(T) {
    tutti::reduce_scatter_v(comms_->collectives, as<T>(in), as<T>(out), in_elements(counts, sizeof(T)),
                            arithmetic(reduction), no_site);
  });
}

void Communicator::broadcast(Buffer buffer, int root) {
  visit(buffer.dtype, [&]<tutti::Transferable T>(T) {
    tutti::broadcast(comms_->collectives, as<T>(buffer), root, no_site);
  });
}

void Communicator::all_gather(Buffer in, Buffer out) {
  visit(in.dtype, [&]<tutti::Transferable T>(T) {
    tutti::all_gather(comms_->collectives, as<T>(in), as<T>(out), no_site);
  });
}

void Communicator::all_gather_v(Buffer in, Buffer out, Counts counts) {
  visit(in.dtype, [&]<tutti::Transferable T>(T) {
    tutti::all_gather_v(comms_->collectives, as<T>(in), as<T>(out), in_elements(counts, sizeof(T)), no_site);
  });
}

void Communicator::gather(Buffer in, Buffer out, int root) {
  visit(in.dtype, [&]<tutti::Transferable T>(T) {
    tutti::gather(comms_->collectives, as<T>(in), as<T>(out), root, no_site);
  });
}

void Communicator::scatter(Buffer in, Buffer out, int root) {
  visit(out.dtype, [&]<tutti::Transferable T>(T) {
    tutti::scatter(comms_->collectives, as<T>(in), as<T>(out), root, no_site);
  });
}

void Communicator::all_to_all(Buffer in, Buffer out) {
  visit(in.dtype, [&]<tutti::Transferable T>(T) {
    tutti::all_to_all(comms_->collectives, as<T>(in), as<T>(out), no_site);
  });
}

void Communicator::all_to_all_v(Buffer in, Buffer out, Counts in_counts, Counts out_counts) {
  visit(in.dtype, [&]<tutti::Transferable T>(T) {
    tutti::all_to_all_v(comms_->collectives, as<T>(in), as<T>(out), in_elements(in_counts, sizeof(T)),
                        in_elements(out_counts, sizeof(T)), no_site);
  });
}

void Communicator::barrier() { tutti::barrier(comms_->collectives, no_site); }

void Communicator::expect_same_call(const std::string& description) {
  using Text = std::array<char, 128>;
  Text own{};
  description.copy(own.data(), own.size() - 1);
  std::vector<Text> all(static_cast<std::size_t>(info_.size));
  tutti::all_gather(comms_->collectives, std::span{&own, 1}, all, no_site);
  const auto other = std::ranges::find_if(all, [&](const Text& text) { return text != all[0]; });
  if (other == all.end()) return;
  fail(std::string{"ranks disagree about a call\n  rank 0: "} + all[0].data() + "\n  rank " +
       std::to_string(other - all.begin()) + ": " + other->data());
}

PeerStatus Communicator::probe(int peer) {
  const tutti::PeerStatus status =
      translating_errors(info_, [&] { return tutti::probe(comms_->messages, peer, no_site); });
  return {status.incoming_bytes.value_or(0), status.free_bytes, status.has_left};
}

void Communicator::send(std::span<const std::byte> bytes, int peer) {
  translating_errors(info_, [&] { tutti::send(comms_->messages, bytes, peer, no_site); });
}

void Communicator::recv(std::span<std::byte> bytes, int peer) {
  translating_errors(info_, [&] { tutti::recv(comms_->messages, bytes, peer, no_site); });
}

void Communicator::check() const {
  translating_errors(info_, [&] { comms_->collectives.check(no_site); });
}

void Communicator::abort(const std::string& reason) const {
  translating_errors(info_, [&] { comms_->collectives.abort(reason, no_site); });
}

void Communicator::fail(const std::string& reason) const {
  abort(reason);
  throw GroupError{reason};
}

}  // namespace tutti_torch
