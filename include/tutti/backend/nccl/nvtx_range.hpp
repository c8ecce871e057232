#pragma once

#include <array>
#include <cstddef>
#include <string>

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

#include <tutti/core/op.hpp>

namespace tutti::detail::nccl {

/// The names under which a communicator's calls show in Nsight, made once so that a call formats nothing.
class NvtxRangeNames {
 public:
  explicit NvtxRangeNames(const std::string& communicator)
      : group_{text({"tutti::Group ", in_quotes(communicator)})} {
    for (std::size_t kind = 0; kind < calls_.size(); ++kind) {
      calls_[kind] = text({"tutti::", name_of(static_cast<Kind>(kind)), " ", in_quotes(communicator)});
    }
  }

  [[nodiscard]] const char* of(Kind kind, std::size_t calls = 1) const {
    return (calls == 1 ? calls_[static_cast<std::size_t>(kind)] : group_).c_str();
  }

 private:
  std::array<std::string, static_cast<std::size_t>(Kind::recv) + 1> calls_;
  std::string group_;
};

/// An NVTX range for a scope. It costs one test while no profiler is attached.
class NvtxRange {
 public:
#if __has_include(<nvtx3/nvToolsExt.h>)
  TUTTI_FORCE_INLINE explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  TUTTI_FORCE_INLINE ~NvtxRange() { nvtxRangePop(); }
#else
  explicit NvtxRange(const char* /*name*/) {}
#endif
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
};

}  // namespace tutti::detail::nccl
