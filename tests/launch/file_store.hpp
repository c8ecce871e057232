#pragma once

#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include <unistd.h>

namespace support {

/// A tutti::KeyValueStore with a file for each key.
struct FileStore {
  std::filesystem::path folder;
  bool replaces = false;

  void set(const std::string& key, const std::string& value) const {
    if (!replaces && std::filesystem::exists(folder / key)) throw std::logic_error{key + " is set already"};
    const auto draft = folder / (key + "~" + std::to_string(::getpid()));
    std::ofstream{draft} << value;
    std::filesystem::rename(draft, folder / key);
  }

  [[nodiscard]] std::string get(const std::string& key) const {
    std::string value;
    while (!(std::ifstream{folder / key} >> value)) ::usleep(1000);
    return value;
  }
};

}  // namespace support
