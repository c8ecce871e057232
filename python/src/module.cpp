// The extension module: it meets the other ranks through PyTorch's store, and makes a Backend.
#include <algorithm>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.hpp"

namespace tutti_torch {
namespace {

/// The store's own `get` has another timeout, and ignores signals, so this one polls.
Store polling_store(c10d::Store& store, SignalPoll& signals) {
  const auto set = [&](const std::string& key, const std::string& value) { store.set(key, value); };
  const auto get = [&](const std::string& key) {
    for (std::chrono::microseconds pause{100}; !store.check({key}); pause += pause / 2) {
      if (signals.poll()) throw GroupError{SignalPoll::abort_reason};
      pause = std::min<std::chrono::microseconds>(pause, poll_period / 2);
      std::this_thread::sleep_for(pause);
    }
    return store.get_to_str(key);
  };
  return {set, get};
}

c10::intrusive_ptr<c10d::Backend> connect(const c10::intrusive_ptr<c10d::Store>& store, std::string name,
                                          int rank, int size, std::vector<std::int64_t> global_ranks,
                                          Milliseconds timeout) {
  CtrlC::start_counting();
  const pybind11::gil_scoped_release without_gil;
  SignalPoll signals;
  try {
    const auto comm =
        std::make_shared<Communicator>(GroupInfo{std::move(name), rank, size, std::move(global_ranks)},
                                       polling_store(*store, signals), timeout);
    return c10::make_intrusive<Backend>(comm, timeout);
  } catch (const GroupError& error) {
    signals.rethrow();
    const pybind11::gil_scoped_acquire gil;
    pybind11::set_error(pybind11::module_::import("torch.distributed").attr("DistBackendError"),
                        error.what());
    throw pybind11::error_already_set{};
  }
}

}  // namespace
}  // namespace tutti_torch

PYBIND11_MODULE(_extension, module) {
  module.def("connect", &tutti_torch::connect);
  module.def("close_all", &tutti_torch::Group::close_all_at_exit);
}
