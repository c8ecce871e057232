#pragma once

#include <cstdint>
#include <cstdio>
#include <string>

#include <tutti/os/fork_shared_array.hpp>
#include "../namespace.hpp"

namespace tutti_run {

/// Prints findings as they come, so that the last one shows how far a check got. Forked children add to it.
class Report {
 public:
  static void ok(const char* topic, TextParts finding) { print("ok", topic, finding, {}); }

  /// Something to know, which does not keep a job from running.
  static void note(const char* topic, TextParts finding, TextParts advice = {}) {
    print("note", topic, finding, advice);
  }

  void problem(const char* topic, TextParts finding, TextParts remedy) {
    ++problems_[0];
    print("PROBLEM", topic, finding, remedy);
  }

  [[nodiscard]] int problems() const { return problems_[0]; }

 private:
  static void print(const char* level, const char* topic, TextParts finding, TextParts advice) {
    std::string lines;
    for (const char letter : text({text(finding), advice.size() == 0 ? "" : "\n-> ", text(advice)})) {
      lines += letter;
      if (letter == '\n') lines.append(24, ' ');
    }
    std::printf("%-8s %-14s %s\n", level, topic, lines.c_str());
    std::fflush(stdout);
  }

  ForkSharedArray<int> problems_{1};
};

inline std::string mebibytes(std::uint64_t bytes) { return text({bytes >> 20, " MiB"}); }

inline std::string counted(int count, const char* thing) {
  return text({count, " ", thing, count == 1 ? "" : "s"});
}

}  // namespace tutti_run
