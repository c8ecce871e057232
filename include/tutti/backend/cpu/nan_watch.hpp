#pragma once

#include <cstddef>
#include <type_traits>

#include <tutti/backend/cpu/lanes.hpp>

namespace tutti::detail::cpu {

/// Which NaN an instruction gives depends on the processor and on the order of its operands, so reductions
/// give a canonical one. Scalar code stores it at once. A loop over vectors only notes here whether it
/// may have made a NaN, which costs less, and if so goes over its output again.
template <DType dtype, std::size_t width>
class NanWatch {
  using L = Lanes<dtype, width>;
  static constexpr bool is_needed = std::is_floating_point_v<typename L::Scalar> && L::count == 2;

 public:
  [[gnu::always_inline]] void note([[maybe_unused]] const typename L::Value* results) {
    if constexpr (is_needed) mark_nans<typename L::Scalar>(marks_, results[0], results[1]);
  }

  /// The results that were noted lie in [first, last) of `out` and, unless it is null, of `copy`.
  [[gnu::always_inline]] void finish([[maybe_unused]] std::byte* out, [[maybe_unused]] std::byte* copy,
                                     [[maybe_unused]] std::size_t first, [[maybe_unused]] std::size_t last) {
    if constexpr (is_needed) {
      if (has_nan<typename L::Scalar>(marks_)) [[unlikely]]
        Lanes<dtype, 0>::make_nans_canonical(out, copy, first, last);
    }
  }

 private:
  typename L::Value marks_{};
};

}  // namespace tutti::detail::cpu
