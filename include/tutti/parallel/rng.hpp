#pragma once

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <tutti/objects/codec.hpp>
#include <tutti/parallel/context.hpp>

namespace tutti {

/// A place in a counter-based random stream, as `curand_init(seed, subsequence, offset, &philox)` takes it.
struct RngState {
  std::uint64_t seed = 0;    ///< chooses the stream
  std::uint64_t offset = 0;  ///< how many numbers of each subsequence have been taken

  friend constexpr bool operator==(const RngState&, const RngState&) = default;
};

/// The number at `index` after `state` in a subsequence of Philox4x32-10, for code that has no cuRAND.
constexpr std::uint32_t philox(const RngState& state, std::uint64_t subsequence, std::uint64_t index = 0) {
  constexpr auto low = [](std::uint64_t both) { return static_cast<std::uint32_t>(both); };
  const std::uint64_t position = state.offset + index;
  std::uint32_t words[] = {low(position >> 2), low(position >> 34), low(subsequence), low(subsequence >> 32)};
  std::uint32_t key[] = {low(state.seed), low(state.seed >> 32)};
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD251'1F53} * words[0];
    const std::uint64_t second = std::uint64_t{0xCD9E'8D57} * words[2];
    words[0] = low(second >> 32) ^ words[1] ^ key[0];
    words[1] = low(second);
    words[2] = low(first >> 32) ^ words[3] ^ key[1];
    words[3] = low(first);
    key[0] += 0x9E37'79B9;
    key[1] += 0xBB67'AE85;
  }
  return words[position % 4];
}

/// A state of an RngTracker under its name. It is Serializable.
struct NamedRngState {
  std::string name;  ///< as `RngScope` takes it
  RngState state;    ///< where its stream stands

  friend bool operator==(const NamedRngState&, const NamedRngState&) = default;
};

namespace detail {

template <Object T>
  requires std::same_as<T, NamedRngState>
struct Codec<T> {
  using Members = Codec<std::pair<std::string, RngState>>;
  static constexpr std::size_t min_bytes = Members::min_bytes;

  static std::string name() { return "NamedRngState"; }
  static void write(ObjectWriter& writer, const T& named) {
    Members::write(writer, std::tie(named.name, named.state));
  }
  static bool read(ObjectReader& reader, T& named) {
    auto members = std::tie(named.name, named.state);
    return Members::read(reader, members);
  }
};

}  // namespace detail

/// States as text to store: for each, a line with its seed, its offset, the length of its name and its name.
inline std::string to_string(const std::vector<NamedRngState>& states) {
  std::string lines;
  for (const auto& [name, state] : states)
    detail::append(lines, {state.seed, " ", state.offset, " ", name.size(), " ", name, "\n"});
  return lines;
}

/// The reverse. Any other text is an ArgumentError.
inline std::vector<NamedRngState> parse_rng_states(std::string_view text, Site site = Site::current()) {
  std::vector<NamedRngState> states;
  const auto expect = [&](bool holds) {
    if (!holds)
      detail::refuse("parse_rng_states", site, {"state ", states.size(), " is not as to_string writes it"});
  };
  const auto take_number = [&] {
    std::uint64_t number = 0;
    const char* const end = text.data() + text.size();
    const auto [next, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    expect(error == std::errc{} && next != end && *next == ' ');
    text = {next + 1, end};
    return number;
  };
  do {
    const RngState state{take_number(), take_number()};
    const std::uint64_t length = take_number();
    expect(length < text.size() && text[length] == '\n');
    states.push_back({std::string{text.substr(0, length)}, state});
    text.remove_prefix(length + 1);
  } while (!text.empty());
  return states;
}

/// Named random streams, one of which is current. One thread uses it at a time.
class RngTracker {
 public:
  /// Current outside any scope. It is the same on the tp and ep ranks, for activations that they share.
  static constexpr std::string_view replicated = "replicated";
  /// Differs on every rank.
  static constexpr std::string_view sharded = "sharded";
  /// The same on every rank, whatever the mesh.
  static constexpr std::string_view global = "global";

  /// The three states above, for a program with no mesh.
  explicit RngTracker(std::uint64_t seed) : RngTracker{seed, Coordinates{}} { place_.reset(); }

  /// The same for a place in a mesh, from a seed that all ranks share.
  RngTracker(std::uint64_t seed, const Coordinates& at) : place_{at} {
    for (const std::string_view name : {replicated, sharded, global}) add(name, seed_of(name, seed));
  }

  /// The same for this rank.
  template <Backend B>
  RngTracker(std::uint64_t seed, const ParallelContext<B>& ctx) : RngTracker{seed, ctx.coordinates()} {}

  /// Adds a state at offset 0. Its name and its seed must be new.
  void add(std::string_view name, std::uint64_t seed, Site site = Site::current()) {
    for (const NamedRngState& known : states_) {
      if (known.name == name)
        detail::refuse("RngTracker::add", site, {"there is already a state ", detail::in_quotes(name)});
      if (known.state.seed == seed) {
        detail::refuse("RngTracker::add", site,
                       {"the state ", detail::in_quotes(known.name), " already has the seed ", seed,
                        ", so both would give the same numbers"});
      }
    }
    states_.push_back({std::string{name}, {.seed = seed}});
  }

  /// Returns the current state for a kernel that draws up to `count` numbers in each subsequence, and moves
  /// past them, to a multiple of the four that Philox makes at once.
  [[nodiscard]] RngState take(std::uint64_t count, Site site = Site::current()) {
    RngState& state = states_[current_].state;
    if (state.offset > UINT64_MAX - 3 || count > UINT64_MAX - 3 - state.offset) {
      detail::refuse("RngTracker::take", site,
                     {count, " numbers from offset ", state.offset, " run past the end of the state ",
                      detail::in_quotes(states_[current_].name)});
    }
    return {state.seed, std::exchange(state.offset, (state.offset + count + 3) / 4 * 4)};
  }

  /// The current state.
  [[nodiscard]] const NamedRngState& current() const { return states_[current_]; }

  /// A copy of this rank's states: to replay from, to send with `broadcast_object`, or to store with
  /// `to_string`.
  [[nodiscard]] std::vector<NamedRngState> save() const { return states_; }

  /// Sets the states that `saved` names, adding those that are new. The current one keeps its name. States
  /// from another place in the mesh, which would repeat that rank's numbers, are an ArgumentError.
  void restore(const std::vector<NamedRngState>& saved, Site site = Site::current()) {
    if (place_) expect_own(saved, site);
    for (const NamedRngState& entry : saved) {
      const std::size_t index = index_of(entry.name);
      if (index == states_.size()) states_.emplace_back();
      states_[index] = entry;
    }
  }

 private:
  friend class RngScope;

  /// `states`, with the seeds that a tracker at this place would give its own three for `seed`.
  friend std::vector<NamedRngState> reseeded(const RngTracker& tracker, std::vector<NamedRngState> states,
                                             std::uint64_t seed) {
    const RngTracker fresh{seed, tracker.place_.value_or(Coordinates{})};
    for (auto& [name, state] : states) {
      if (name == replicated || name == sharded || name == global) state.seed = fresh.seed_of(name, seed);
    }
    return states;
  }

  /// The seed of one of the three states at this place, where `global` has `seed`.
  [[nodiscard]] std::uint64_t seed_of(std::string_view name, std::uint64_t seed) const {
    using detail::mix, detail::to_size;
    if (name == global) return seed;
    const Coordinates& at = *place_;
    const std::uint64_t base = mix(mix(0, seed), 0);
    const std::uint64_t replica = mix(mix(mix(mix(base, 1), to_size(at.pp)), to_size(at.dp)), to_size(at.cp));
    return name == replicated ? replica : mix(mix(replica, to_size(at.ep)), to_size(at.tp));
  }

  /// A state tells its place by its seed, which follows from the seed of `global`: the saved one, or this
  /// one's.
  void expect_own(const std::vector<NamedRngState>& saved, const Site& site) const {
    const std::uint64_t own_seed = states_[index_of(global)].state.seed;
    std::uint64_t saved_seed = own_seed;
    for (const auto& [name, state] : saved) saved_seed = name == global ? state.seed : saved_seed;
    for (const auto& [name, state] : saved) {
      if (name != replicated && name != sharded) continue;
      if (state.seed == seed_of(name, saved_seed) || state.seed == seed_of(name, own_seed)) continue;
      detail::refuse(
          "RngTracker::restore", site,
          {"the state ", detail::in_quotes(name), " was not saved at this rank's place in the mesh (ep ",
           place_->ep, ", pp ", place_->pp, ", dp ", place_->dp, ", cp ", place_->cp, ", tp ", place_->tp,
           "), so two ranks could draw the same numbers; each rank restores what it saved"});
    }
  }

  [[nodiscard]] std::size_t index_of(std::string_view name) const {
    std::size_t index = 0;
    while (index < states_.size() && states_[index].name != name) ++index;
    return index;
  }

  std::optional<Coordinates> place_;
  std::vector<NamedRngState> states_;
  std::size_t current_ = 0;
};

/// Makes a state current until its scope ends; if not `enabled`, it does nothing. Scopes nest.
class RngScope {
 public:
  [[nodiscard]] explicit RngScope(RngTracker& tracker, std::string_view name = RngTracker::sharded,
                                  bool enabled = true, Site site = Site::current())
      : tracker_{tracker}, outer_{tracker.current_} {
    if (!enabled) return;
    const std::size_t index = tracker.index_of(name);
    if (index == tracker.states_.size())
      detail::refuse("RngScope", site, {"there is no state ", detail::in_quotes(name), "; add it first"});
    tracker.current_ = index;
  }
  RngScope(const RngScope&) = delete;
  RngScope& operator=(const RngScope&) = delete;
  ~RngScope() { tracker_.current_ = outer_; }

 private:
  RngTracker& tracker_;
  std::size_t outer_;
};

}  // namespace tutti
