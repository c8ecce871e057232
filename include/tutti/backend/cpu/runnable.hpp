#pragma once

namespace tutti::detail::cpu {

/// What a Worker runs. It holds its own link of the worker's list, so that adding it cannot fail.
class Runnable {
 public:
  virtual void run() noexcept = 0;

 protected:
  ~Runnable() = default;

 private:
  friend class Worker;
  Runnable* next_ = nullptr;
};

}  // namespace tutti::detail::cpu
