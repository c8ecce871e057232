#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <tutti/core/text.hpp>
#include <tutti/os/kernel_file.hpp>

namespace tutti::detail {

/// The environment with which a process began its program, whatever it has set since. It is empty for a
/// process that this one may not inspect.
class InitialEnvironment {
 public:
  /// This process's.
  InitialEnvironment() : InitialEnvironment{"self"} {}

  [[nodiscard, gnu::cold]] InitialEnvironment of_parent() const {
    const std::string status = read_kernel_file(folder_ + "stat");
    // The program's name, which may hold anything, is followed by ") STATE PARENT".
    std::string_view rest = std::string_view{status}.substr(status.rfind(')') + 1);
    for (int field = 0; field < 2; ++field) take_until(rest, ' ');
    return InitialEnvironment{rest.empty() ? "0" : take_until(rest, ' ')};
  }

  [[nodiscard]] bool empty() const { return settings_.empty(); }

  [[nodiscard, gnu::cold]] std::optional<std::string_view> find(std::string_view name) const {
    for (std::string_view rest = settings_; !rest.empty();) {
      std::string_view setting = take_until(rest, '\0');
      if (take_until(setting, '=') == name) return setting;
    }
    return std::nullopt;
  }

 private:
  [[gnu::cold]] explicit InitialEnvironment(std::string_view process)
      : folder_{text({"/proc/", process, "/"})}, settings_{read_kernel_file(folder_ + "environ")} {}

  std::string folder_;
  std::string settings_;
};

}  // namespace tutti::detail
