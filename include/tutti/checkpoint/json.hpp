#pragma once

#include <string>

#include <nlohmann/json.hpp>

namespace tutti::detail {

using Json = nlohmann::json;

/// Takes a parser's events. All handlers derive from it, so that the parser is compiled only once.
using JsonHandler = Json::json_sax_t;

inline constexpr int max_json_depth = 128;

inline void parse_json(const std::string& json, JsonHandler& handler) { Json::sax_parse(json, &handler); }

}  // namespace tutti::detail
