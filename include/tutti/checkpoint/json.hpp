#pragma once

#include <string>

#include <nlohmann/json.hpp>

#include <tutti/checkpoint/errors.hpp>

namespace tutti::detail {

using Json = nlohmann::json;

/// Takes a parser's events. All handlers derive from it, so that the parser is compiled only once.
using JsonHandler = Json::json_sax_t;

inline constexpr int max_json_depth = 128;

/// The parser would take a null byte for the end, and ignore what follows.
inline void parse_json(const fs::path& path, const std::string& json, JsonHandler& handler) {
  Json::sax_parse(json, &handler);
  if (json.find('\0') != std::string::npos) reject_file(path, {"it is not valid JSON: it has a null byte"});
}

}  // namespace tutti::detail
