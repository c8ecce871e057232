#pragma once

#include <concepts>
#include <cstdio>
#include <exception>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include <sys/mman.h>
#include <unistd.h>

#include <tutti/catch2.hpp>

namespace support {

/// Fails the test unless `text` holds every one of `parts`.
inline void check_mentions(const std::string& text, std::initializer_list<std::string_view> parts,
                           tutti::Site site = tutti::Site::current()) {
  for (const std::string_view part : parts) {
    if (text.find(part) == std::string::npos)
      FAIL("line " << site.line() << ": no \"" << part << "\" in:\n" << text);
  }
  SUCCEED();
}

/// Fails the test unless `action` throws an `Expected` whose message holds every one of `parts`.
template <std::derived_from<std::exception> Expected>
void check_throws(const std::function<void()>& action, std::initializer_list<std::string_view> parts = {},
                  tutti::Site site = tutti::Site::current()) {
  try {
    action();
  } catch (const Expected& error) {
    return check_mentions(error.what(), parts, site);
  } catch (const std::exception& error) {
    FAIL("line " << site.line() << ": the wrong exception: " << error.what());
  }
  FAIL("line " << site.line() << ": nothing was thrown");
}

/// A zeroed value that the ranks of a test share with each other and with the test.
template <std::default_initializable T>
class Shared {
 public:
  Shared() { REQUIRE(memory_ != MAP_FAILED); }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { munmap(memory_, sizeof(T)); }

  T& operator*() const { return *static_cast<T*>(memory_); }
  T* operator->() const { return static_cast<T*>(memory_); }

 private:
  void* memory_ = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
};

/// What `action` writes to stderr, up to 4 KiB.
inline std::string stderr_of(const std::function<void()>& action) {
  std::FILE* file = std::tmpfile();
  const int saved = ::dup(STDERR_FILENO);
  ::dup2(::fileno(file), STDERR_FILENO);
  action();
  ::dup2(saved, STDERR_FILENO);
  ::close(saved);
  std::string text(4096, '\0');
  REQUIRE(std::fseek(file, 0, SEEK_SET) == 0);
  text.resize(std::fread(text.data(), 1, text.size(), file));
  std::fclose(file);
  return text;
}

}  // namespace support
