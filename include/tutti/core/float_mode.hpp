#pragma once

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace tutti::detail {

/// While it lives, this thread rounds to nearest, keeps subnormal numbers and traps nothing, whatever mode
/// the program has set. Loading a library that was linked with -ffast-math is enough to set another.
/// It covers arithmetic whose operands are loaded, and whose results are stored, in its scope.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#if defined(__x86_64__) || defined(__aarch64__)
  // Reading the control register is cheap, and writing it is not.
  DefaultFloatMode() : saved_{read()} {
    if (!is_default(saved_)) [[unlikely]]
      write(default_mode);
  }
  ~DefaultFloatMode() {
    if (!is_default(saved_)) [[unlikely]]
      write(saved_);
  }

 private:
#if defined(__x86_64__)
  using Mode = std::uint32_t;  // MXCSR, whose low six bits record exceptions
  static constexpr Mode default_mode = 0x1F80;
  static bool is_default(Mode mode) { return (mode & 0xFFC0) == default_mode; }
  static Mode read() { return __builtin_ia32_stmxcsr(); }
  static void write(Mode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#else
  using Mode = std::uint64_t;  // FPCR
  static constexpr Mode default_mode = 0;
  static bool is_default(Mode mode) { return mode == default_mode; }
  static Mode read() {
    Mode mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  Mode saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace tutti::detail
