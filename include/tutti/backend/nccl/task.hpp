#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <tutti/backend/nccl/engine.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// An asynchronous launch: it runs on each communicator's side stream, between a fork and a join.
class Engine::Task {
 public:
  void start(Calls calls) {
    calls.front().engine->expect_no_raw_group(name_of(calls.front().op), calls.front().op.site);
    for (const auto& [engine, stream, op] : calls)
      engine->pooled_buffers(op, stream).check(engine->info(), name_of(op), op.site);
    calls_.clear();
    used_ = 0;
    for (const auto& call : calls) {
      Engine& engine = *call.engine;
      const bool forked = !calls_.empty() && calls_.back().engine == &engine &&
                          calls[calls_.size() - 1].stream == call.stream;
      if (!forked) {
        const DeviceScope scope{engine.device()};
        // A capture of that stream takes the side stream in too.
        engine.note_use_of(call.stream);
        order_streams(call.stream, engine.fork_, engine.side_stream_.get());
        add_join(engine);
      }
      calls_.push_back({&engine, engine.side_stream_.get(), call.op});
    }
    calls_.size() == 1 ? calls_[0].engine->run(calls_[0].op, calls_[0].stream) : run_all(calls_);
    for (const auto& [engine, stream, op] : calls)
      engine->pooled_buffers(op, stream).record(engine->side_stream_.get());
    for (Join& join : std::span{joins_.data(), used_}) {
      const DeviceScope scope{join.device};
      join.launch = join.engine->comm_->launches.made;
      expect(cudaEventRecord(join.event.get(), join.engine->side_stream_.get()), "record an event");
    }
  }

  /// It cannot throw, since a destructor calls it; an error fails the communicators.
  void order(cudaStream_t stream) {
    const DeviceScope scope{joins().front().device};
    for (const Join& join : joins()) {
      const cudaError_t result = cudaStreamWaitEvent(stream, join.event.get(), 0);
      if (result != cudaSuccess && result != cudaErrorCudartUnloading)  // after `main`, nothing follows
        join.engine->fail({ErrorKind::backend,
                           text({"cannot make a stream wait: ", cudaGetErrorString(cudaGetLastError())})});
    }
  }

  void synchronize() {
    for (const Join& join : joins())
      join.engine->comm_->await("Work::synchronize", site(), [&] { return has_finished(join); });
    verify("Work::synchronize");
  }

  [[nodiscard]] bool done() const {
    if (std::ranges::any_of(joins(),
                            [](const Join& join) { return join.engine->comm_->failure_state.has_failed(); }))
      return true;
    if (!std::ranges::all_of(joins(), [this](const Join& join) { return has_finished(join); })) {
      for (Backoff backoff; MonitoredComm::advance_connectors();)
        backoff.pause();  // a loop over this call is a wait too
      return false;
    }
    verify("Work::done");
    return true;
  }

 private:
  struct Join {
    Engine* engine;
    int device;
    Event event;
    std::uint64_t launch = 0;
  };

  [[nodiscard]] std::span<const Join> joins() const { return {joins_.data(), used_}; }
  [[nodiscard]] const Site& site() const { return calls_.front().op.site; }
  [[nodiscard]] bool has_finished(const Join& join) const {
    const DeviceScope scope{join.device};
    const RelaxedCapture relaxed;
    MonitoredComm& comm = *join.engine->comm_;
    return comm.has_finished(cudaEventQuery(join.event.get()), "Work", site()) &&
           comm.try_confirm(join.launch);
  }

  void verify(const char* what) const {
    for (const Join& join : joins()) {
      MonitoredComm& comm = *join.engine->comm_;
      comm.verify_device(what, site());
      comm.launches.verify_through(join.launch);
    }
  }

  void add_join(Engine& engine) {
    if (std::ranges::find(joins(), &engine, &Join::engine) != joins().end()) return;
    if (used_ == joins_.size()) joins_.push_back({&engine, engine.device(), make_event()});
    Join& join = joins_[used_++];
    if (join.device != engine.device()) join.event = make_event();
    join.engine = &engine;
    join.device = engine.device();
  }

  std::vector<Call<Engine, cudaStream_t>> calls_;
  std::vector<Join> joins_;  // those past `used_` are kept for their events
  std::size_t used_ = 0;
};

}  // namespace tutti::detail::nccl
