#pragma once

#include <cstddef>
#include <cstdint>

namespace tutti::detail {

/// The calls that an engine runs. All others are made of these.
enum class Kind : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  broadcast,
  all_gather,
  gather,
  scatter,
  all_to_all,
  barrier,
  send,
  recv,
};

/// Which ranks use a call's input, or its output.
enum class UsedBy : std::uint8_t { none, root, all };

/// What `Op::root` is.
enum class RankArgument : std::uint8_t { none, root, peer };

/// What holds for every call of one kind.
struct KindTraits {
  Kind kind;
  const char* name;
  RankArgument rank;
  UsedBy in;
  UsedBy out;
  bool reduces;
  bool splits_in;  ///< the input has a part for each rank
  bool joins_out;  ///< the output has a part from each rank
};

// clang-format off
inline constexpr KindTraits kind_table[] = {
    // kind                name              rank                in            out           reduces splits joins
    {Kind::all_reduce,     "all_reduce",     RankArgument::none, UsedBy::all,  UsedBy::all,  true,  false, false},
    {Kind::reduce,         "reduce",         RankArgument::root, UsedBy::all,  UsedBy::root, true,  false, false},
    {Kind::reduce_scatter, "reduce_scatter", RankArgument::none, UsedBy::all,  UsedBy::all,  true,  true,  false},
    {Kind::broadcast,      "broadcast",      RankArgument::root, UsedBy::root, UsedBy::all,  false, false, false},
    {Kind::all_gather,     "all_gather",     RankArgument::none, UsedBy::all,  UsedBy::all,  false, false, true},
    {Kind::gather,         "gather",         RankArgument::root, UsedBy::all,  UsedBy::root, false, false, true},
    {Kind::scatter,        "scatter",        RankArgument::root, UsedBy::root, UsedBy::all,  false, true,  false},
    {Kind::all_to_all,     "all_to_all",     RankArgument::none, UsedBy::all,  UsedBy::all,  false, true,  true},
    {Kind::barrier,        "barrier",        RankArgument::none, UsedBy::none, UsedBy::none, false, false, false},
    {Kind::send,           "send",           RankArgument::peer, UsedBy::all,  UsedBy::none, false, false, false},
    {Kind::recv,           "recv",           RankArgument::peer, UsedBy::none, UsedBy::all,  false, false, false},
};
// clang-format on

constexpr const KindTraits& traits_of(Kind kind) { return kind_table[static_cast<std::size_t>(kind)]; }

static_assert(
    [] {
      for (const KindTraits& row : kind_table) {
        if (&traits_of(row.kind) != &row) return false;
      }
      return true;
    }(),
    "the rows of kind_table are in the order of Kind");

constexpr const char* name_of(Kind kind) { return traits_of(kind).name; }

/// The kinds whose rows meet a condition. It holds them as bits, so that a test on every call reads no
/// memory.
class KindSet {
 public:
  constexpr explicit KindSet(bool (*condition)(const KindTraits&)) {
    for (const KindTraits& row : kind_table)
      bits_ |= condition(row) ? 1U << static_cast<unsigned>(row.kind) : 0;
  }

  [[nodiscard]] constexpr bool contains(Kind kind) const {
    return (bits_ >> static_cast<unsigned>(kind) & 1) != 0;
  }

 private:
  unsigned bits_ = 0;
};

constexpr bool reduces(Kind kind) {
  constexpr KindSet kinds{[](const KindTraits& row) { return row.reduces; }};
  return kinds.contains(kind);
}

constexpr bool has_root(Kind kind) {
  constexpr KindSet kinds{[](const KindTraits& row) { return row.rank == RankArgument::root; }};
  return kinds.contains(kind);
}

/// A send or a recv, as opposed to a collective.
constexpr bool is_transfer(Kind kind) {
  constexpr KindSet kinds{[](const KindTraits& row) { return row.rank == RankArgument::peer; }};
  return kinds.contains(kind);
}

}  // namespace tutti::detail
