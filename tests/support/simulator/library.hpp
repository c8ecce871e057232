#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace simulator {

/// A loaded shared library whose calls can be redirected. Only this process's copy of its pages changes.
/// It stays loaded. Whatever cannot be done ends in `unsupported`.
class Library {
 public:
  /// Gives the replacement for the function `name`, or null to leave it alone.
  using Replacements = std::function<void*(const char* name)>;

  explicit Library(const std::string& path);

  /// The function that the library exports as `name`.
  [[nodiscard]] void* exported(const char* name) const;

  /// Redirects functions inside the library, exported or not, and returns how many. It finds them in the
  /// symbol table, which `strip` removes.
  std::size_t redirect_functions(const Replacements& replacements) const;

  /// Redirects the calls that the library makes through the dynamic linker.
  void redirect_imports(const Replacements& replacements) const;

  [[nodiscard]] std::uintptr_t offset_of(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - base_;
  }

  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  std::string path_;
  void* handle_;
  std::uintptr_t base_ = 0;
};

/// Makes a function that ignores its arguments and jumps to `target` with `name` as the first.
void* bind_name(int (*target)(const char*), std::string_view name);

}  // namespace simulator
