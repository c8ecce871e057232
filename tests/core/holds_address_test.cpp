// Which types hold an address, and so cannot travel between ranks.
#include <array>
#include <bitset>
#include <chrono>
#include <complex>
#include <functional>
#include <optional>
#include <source_location>
#include <span>
#include <string_view>
#include <system_error>
#include <variant>
#include <vector>

#include <tutti/core/dtype.hpp>
#include <tutti/core/shape.hpp>

namespace holds_address_test {

using tutti::Transferable;

template <tutti::detail::Object T>
struct After {
  char name[4096];
  std::optional<int> limit;
  tutti::bfloat16 scale;
  std::chrono::milliseconds timeout{5};
  T last;
};

template <tutti::detail::Object T>
struct Derived : After<T> {
  int more;
};

template <tutti::detail::Object... Ts>
constexpr bool all_are(bool travels) {
  return (int{Transferable<Ts>} + ...) == (travels ? int{sizeof...(Ts)} : 0);
}

/// Whether all ways to hold a `T` give one answer.
template <tutti::detail::Object T>
constexpr bool always(bool travels) {
  return all_are<T, const T, std::optional<T>, std::array<T, 2>, std::variant<int, T>, After<T>,
                 After<T[2][3]>, Derived<After<std::optional<T>>>>(travels);
}

/// A string that is stored in place, though it looks like a view and is made from one.
class ShortName {
 public:
  ShortName() = default;
  template <std::convertible_to<std::string_view> Text>
  ShortName(const Text& text) : size_{std::string_view{text}.copy(letters_, sizeof letters_)} {}
  [[nodiscard]] const char* data() const { return letters_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  char letters_[16]{};
  std::size_t size_ = 0;
};

class Label {
 public:
  explicit Label(const char* text) : text_{text} {}
  Label() = default;
  [[nodiscard]] char initial() const { return *text_; }

 private:
  const char* text_ = nullptr;
};

/// It cannot be made from bytes, since an optional is a union.
class Limit {
 public:
  explicit Limit(double value) : value_{value} {}
  [[nodiscard]] bool is_set() const { return value_.has_value(); }

 private:
  std::optional<double> value_;
};

union Number {
  double real;
  long whole;
};

static_assert(always<const char*>(false) && always<std::string_view>(false) &&
              always<std::span<int>>(false) && always<void (*)()>(false) &&
              always<std::vector<int>::iterator>(false) && always<std::error_code>(false));
static_assert(!Transferable<std::reference_wrapper<int>> && !Transferable<std::initializer_list<int>> &&
              !Transferable<std::source_location> && !Transferable<long Number::*>);
static_assert(always<Label>(false) && Transferable<Limit>);
static_assert(always<double>(true) && always<ShortName>(true) && always<Number>(true) &&
              always<tutti::Shape>(true));
static_assert(Transferable<After<std::bitset<128>>> && Transferable<After<std::complex<double>>> &&
              Transferable<After<std::chrono::system_clock::time_point>>);

}  // namespace holds_address_test
