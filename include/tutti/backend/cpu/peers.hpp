#pragma once

namespace tutti::detail::cpu {

/// The other ranks, for a range-based `for`. Each rank starts with its successor, so that they do not all
/// address the same peer at once.
class Peers {
 public:
  struct Sentinel {};

  Peers(int rank, int size) : rank_{rank}, size_{size}, peer_{rank} { ++*this; }

  [[nodiscard]] Peers begin() const { return *this; }
  static Sentinel end() { return {}; }

  int operator*() const { return peer_; }
  void operator++() { peer_ = peer_ + 1 == size_ ? 0 : peer_ + 1; }
  bool operator==(Sentinel /*end*/) const { return peer_ == rank_; }

 private:
  int rank_;
  int size_;
  int peer_;
};

}  // namespace tutti::detail::cpu
