#pragma once

// What the tests of the calls that are built from several collectives share.

#include <cstddef>
#include <vector>

#include "suite.hpp"

namespace support {

/// The kinds of target that a call can go to.
enum class TargetKind { ordered, grouped, asynchronous };
inline constexpr TargetKind target_kinds[] = {TargetKind::ordered, TargetKind::grouped,
                                              TargetKind::asynchronous};

/// Has `call` make one call on a target of that kind, and waits for it.
template <std::invocable<Comm&> Call>
void call_in(TargetKind kind, Comm& comm, Call call) {
  if (kind == TargetKind::ordered) return call(comm);
  if (kind == TargetKind::asynchronous) {
    auto target = comm.async();
    return call(target).wait();
  }
  tutti::Group group{comm};
  call(group);
}

using Ints = std::vector<int>;

/// Fails at the first difference, without printing two long lists.
inline void check_same(const Ints& got, const Ints& want, tutti::Site site = tutti::Site::current()) {
  if (got.size() != want.size())
    FAIL("line " << site.line() << ": " << got.size() << " elements, not " << want.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] != want[i])
      FAIL("line " << site.line() << ": element " << i << " is " << got[i] << ", not " << want[i]);
  }
  SUCCEED();
}

inline void check_holds(const Comm& comm, const Array<int>& array, const Ints& want,
                        tutti::Site site = tutti::Site::current()) {
  check_same(download(comm, array), want, site);
}

/// An output in which an element that no call wrote shows.
inline Array<int> unwritten(const Comm& comm, std::size_t count) { return upload(comm, Ints(count, -1)); }

/// A tensor class that states strides, and a shape that need not be true.
struct StridedTensor {
  int* elements;
  std::size_t count;
  tutti::Shape extents;
  tutti::Shape steps;

  [[nodiscard]] int* data() const { return elements; }
  [[nodiscard]] std::size_t size() const { return count; }
  [[nodiscard]] tutti::Shape shape() const { return extents; }
  [[nodiscard]] tutti::Shape strides() const { return steps; }
};

}  // namespace support
