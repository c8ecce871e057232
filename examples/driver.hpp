#pragma once

// Greedy decoding, for the language models here. driver.py turns text into tokens and back.

#include <algorithm>
#include <chrono>
#include <concepts>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include <tutti/checkpoint.hpp>

namespace driver {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// What a model is made from.
struct Job {
  tutti::Checkpoint checkpoint;
  nlohmann::json config;
  int positions;  ///< the most tokens that it will be given, in all
};

/// `computes` is JSON, with the only values that the model computes for some of config.json's keys. `next`
/// returns the likeliest token after these, which continue those of the earlier calls.
template <class M, class B>
concept Model = std::constructible_from<M, const tutti::Communicator<B>&, const Job&> &&
                requires(M model, std::span<const int> tokens) {
                  { M::computes } -> std::convertible_to<const char*>;
                  { model.next(tokens) } -> std::same_as<int>;
                };

/// With a value that it does not compute, a model would run and print the wrong text. Null is as good as
/// none.
inline nlohmann::json read_config(const std::filesystem::path& folder, const char* computes) {
  const std::string path = folder / "config.json";
  std::ifstream file{path};
  auto config = nlohmann::json::parse(file, nullptr, false);
  if (!config.is_object()) throw std::runtime_error{path + " is missing, or is not a JSON object"};
  for (const auto& [key, values] : nlohmann::json::parse(computes).get<nlohmann::json::object_t>()) {
    const nlohmann::json::json_pointer pointer{"/" + key};
    const nlohmann::json value = config.contains(pointer) ? config.at(pointer) : nullptr;
    if (value.is_null() || std::count(values.begin(), values.end(), value) != 0) continue;
    throw std::runtime_error{(std::ostringstream{} << path << " has " << key << " " << value
                                                   << ", but this example runs only " << values[0])
                                 .str()};
  }
  return config;
}

/// The tokens that end a text. As in `transformers`, generation_config.json overrides config.json.
inline nlohmann::json stop_tokens(const std::filesystem::path& folder, nlohmann::json config) {
  if (std::ifstream file{folder / "generation_config.json"}) config.update(nlohmann::json::parse(file));
  const nlohmann::json& stops = config["eos_token_id"];
  return stops.is_array() ? stops : nlohmann::json::array({stops});
}

/// The whole program `NAME FOLDER [NEW_TOKENS TOKEN...]`. Rank 0 prints each new token, and then the speed.
/// With only a folder, it checks the configuration.
template <tutti::Backend B, Model<B> M>
int generate(int argc, char** argv) try {
  if (argc < 2 || argc == 3)
    throw std::runtime_error{std::string{"usage: "} + argv[0] + " FOLDER [NEW_TOKENS TOKEN...]"};
  const std::filesystem::path folder = argv[1];
  const nlohmann::json config = read_config(folder, M::computes);
  if (argc == 2) return 0;
  const int wanted = std::stoi(argv[2]);
  if (wanted < 1 || wanted > 1 << 24) throw std::runtime_error{"NEW_TOKENS must be from 1 to 2^24"};
  std::vector<int> prompt;
  for (int index = 3; index < argc; ++index) prompt.push_back(std::stoi(argv[index]));

  const auto tp = tutti::init<B>();
  const Job job{tutti::Checkpoint{folder}, config, static_cast<int>(prompt.size()) + wanted};
  const nlohmann::json stops = stop_tokens(folder, job.config);
  M model{tp, job};

  tutti::barrier(tp);
  const auto start = Clock::now();
  constexpr std::size_t longest_pass = 256;  // bounds the memory for attention scores
  int token = 0, made = 0;
  for (std::size_t done = 0; done < prompt.size(); done += longest_pass)
    token = model.next(std::span{prompt}.subspan(done, std::min(longest_pass, prompt.size() - done)));
  for (;; token = model.next({&token, 1})) {
    if (tp.rank() == 0) std::printf("%d\n", token);
    std::fflush(stdout);
    if (++made == wanted || std::count(stops.begin(), stops.end(), token) != 0) break;
  }
  const double seconds = seconds_since(start);

  if (tp.rank() == 0) {
    std::printf("%d tokens on %d rank%s: %.1f tokens/s", made, tp.size(), tp.size() == 1 ? "" : "s",
                made / seconds);
  }
  if constexpr (requires { model.seconds_communicating(); }) {
    const double share = tutti::all_reduce_value(tp, model.seconds_communicating(), tutti::avg) / seconds;
    if (tp.rank() == 0) std::printf(", %.1f%% of the time communicating or waiting", 100 * share);
  }
  if (tp.rank() == 0) std::printf("\n");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

}  // namespace driver
