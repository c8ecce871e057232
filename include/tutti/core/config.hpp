#pragma once

// The two ways to build. By default every file compiles all that it uses. With TUTTI_SEPARATE_COMPILATION,
// only the file that also defines TUTTI_IMPLEMENTATION compiles the functions that are marked TUTTI_INLINE.
//
// Such a function is declared in one header and defined in another, which is included under
// `#if TUTTI_DEFINITIONS`. What only those definitions use is ordinary inline code, and other files never
// read it.

#if !defined(TUTTI_SEPARATE_COMPILATION)
#ifdef TUTTI_IMPLEMENTATION
#error "TUTTI_IMPLEMENTATION needs TUTTI_SEPARATE_COMPILATION, in this file and in all others"
#endif
#define TUTTI_DEFINITIONS 1
#define TUTTI_INLINE inline
#elif defined(TUTTI_IMPLEMENTATION)
#define TUTTI_DEFINITIONS 1
// Weak, so that a program can link one such file for each back end, though all define the common parts.
#define TUTTI_INLINE __attribute__((weak))
#else
#define TUTTI_DEFINITIONS 0
#define TUTTI_INLINE
#endif

// For the functions on a call's way to its engine. While all of them are inlined, and those that are not take
// a copy of the Op, the compiler keeps it in registers and drops the tests that its kind and dtype decide.
// Without optimisation it would drop none, and only compile longer.
#ifdef __OPTIMIZE__
#define TUTTI_FORCE_INLINE __attribute__((always_inline))
#else
#define TUTTI_FORCE_INLINE
#endif

namespace tutti::detail {

// Files that mix the two ways fail to link, since linkers refuse a symbol that is thread-local in only some.
// NOLINTBEGIN(readability-identifier-naming): the linker's message shows the name
#ifdef TUTTI_SEPARATE_COMPILATION
[[gnu::visibility("hidden")]] inline char define_TUTTI_SEPARATE_COMPILATION_in_all_files_or_none;
#else
[[gnu::visibility("hidden")]] inline thread_local char define_TUTTI_SEPARATE_COMPILATION_in_all_files_or_none;
#endif
// NOLINTEND(readability-identifier-naming)

// Each file refers to the symbol, because lld checks only references.
[[gnu::used]] static char* build_mode_guard() {
  return &define_TUTTI_SEPARATE_COMPILATION_in_all_files_or_none;
}

}  // namespace tutti::detail
