#pragma once

#include <string>
#include <utility>

#include <nlohmann/json.hpp>

namespace tutti::detail {

using Json = nlohmann::json;

/// Takes a parser's events. All handlers derive from it, so that the parser is compiled only once.
using JsonHandler = Json::json_sax_t;

inline constexpr int max_json_depth = 128;

inline void parse_json(const std::string& json, JsonHandler& handler) {
#if NLOHMANN_JSON_VERSION_MAJOR == 3 && NLOHMANN_JSON_VERSION_MINOR == 11
  // What `Json::sax_parse` does for JSON. That function also compiles the readers of five binary formats.
  auto input = nlohmann::detail::input_adapter(json);
  nlohmann::detail::parser<Json, decltype(input)>{std::move(input)}.sax_parse(&handler);
#else
  Json::sax_parse(json, &handler);
#endif
}

}  // namespace tutti::detail
