#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <tutti/comm/comm_state.hpp>
#include <tutti/comm/holds.hpp>
#include <tutti/comm/region_set.hpp>
#include <tutti/comm/unwaited.hpp>
#include <tutti/comm/validate.hpp>
#include <tutti/comm/work.hpp>
#include <tutti/core/signature.hpp>

namespace tutti::detail {

/// Validated calls that launch as one, from their recording until they have been waited for.
template <Backend B>
class Batch final : public AsyncLaunchOn<typename B::Stream>, public UnwaitedLaunch {
 public:
  using Stream = typename B::Stream;
  using Engine = typename B::Engine;
  using Owner = std::unique_ptr<Batch, AsyncLaunch::Recycle>;

  /// An empty batch, whose storage comes from `owner`'s free list and goes back there.
  static Owner open(CommState<B>& owner) {
    std::unique_ptr<AsyncLaunch> reused = owner.take_free_launch();
    Owner batch{reused ? static_cast<Batch*>(reused.release()) : new Batch};
    batch->owner_ = owner.shared_from_this();
    return batch;
  }

  [[nodiscard]] bool empty() const { return calls_.empty(); }
  [[nodiscard]] std::span<const Call<Engine, Stream>> calls() const { return calls_; }

  void record(CommState<B>& comm, Stream stream, const Op& op) {
    expect_independent(comm.info(), op);
    writes_.add(op.out);
    if (op.in.data != op.out.data || op.in.bytes > op.out.bytes) {
      reads_.add(op.in);
      hold(op.in);
    }
    hold(op.out);
    if (members_.empty() || members_.back().get() != &comm) add_member(comm.shared_from_this());
    has_own_transfer_ |= is_transfer(op.kind) && op.root == comm.info().rank;
    calls_.push_back({&comm.engine(), stream, op});
  }

  /// Keeps memory that tutti allocated for a recorded call, whatever the user does with the result.
  void keep(Allocation memory) { kept_.push_back(std::move(memory)); }

  /// Records all of the calls of `inner`, or none.
  void absorb(Batch& inner) {
    for (const auto& call : inner.calls_) expect_independent(call.engine->info(), call.op);
    for (const auto& call : inner.calls_) record(inner.member_with(call.engine), call.stream, call.op);
    for (Allocation& memory : inner.kept_) keep(std::move(memory));
  }

  /// Orders each call's stream after the unwaited launches that it conflicts with.
  void order_after_unwaited(bool is_async = false) const {
    if (!UnwaitedLaunch::any()) return;
    try {
      for (const auto& [engine, stream, op] : calls_)
        member_with(engine).order_after_unwaited(footprint_of(op), stream, name_of(op), op.site, is_async);
    } catch (const Error& error) {
      for (const auto& member : members_) member->fail_for_own_error(reason_of(error));
      throw;
    }
  }

  /// Launches in the order of the calls' streams.
  void run() {
    try {
      const CallGuards guards{*this};
      order_after_unwaited();
      Engine::run_all(calls_);
    } catch (const std::exception&) {
      rethrow();
    }
  }

  /// Launches beside the calls' streams. `wait()` will order `origin`.
  static Work start(Owner batch, Stream origin) {
    try {
      batch->start_from(origin);
    } catch (const std::exception&) {
      batch->rethrow();
    }
    return Work{std::move(batch)};
  }

  void order_origin(const Site& site) override { order(origin_, site); }

  void order(Stream waiter, const Site& site) override {
    owner_->expect_own_process("Work::wait", site);
    task_.order(waiter);
    if constexpr (std::equality_comparable<Stream>) {
      // The stream that it started from has not waited, and could use its buffers or pooled blocks again.
      if (waiter != origin_) {
        unwaited_ = unwaited_ && !holds_.empty();
        return check("Work::wait", site);
      }
    }
    release_and_check("Work::wait", site);
  }

  void synchronize(const Site& site) override {
    owner_->collective_step("Work::synchronize", site, [&] { task_.synchronize(); });
    release_and_check("Work::synchronize", site);
  }

  bool done(const Site& site) override {
    if (!owner_->collective_step("Work::done", site, [&] { return task_.done(); })) return false;
    release_and_check("Work::done", site);
    return true;
  }

  void precede(const Waiter& waiter, bool reads_result) override {
    // A captured call runs when its graph does, so it is ordered only with the rest of that graph.
    if (capture_ != 0 && waiter.capture != capture_) return;
    try {
      if (can_order(waiter)) {
        task_.order(*static_cast<const Stream*>(waiter.stream));
      } else {
        task_.synchronize();
      }
    } catch (const Error&) {  // a failure is thrown below, if it concerns the waiter
      if (std::ranges::none_of(members_, &CommState<B>::has_failed)) throw;
    }
    for (const auto& member : members_) {
      if (member->is_failure_reported()) continue;
      if (reads_result) member->check(waiter.what, waiter.site);
      if (!can_order(waiter) && member->has_failed()) return;  // it stays listed, for a later reader
    }
    if (!can_order(waiter)) unlist();
  }

  /// Forgets the calls.
  void clear() {
    calls_.clear();
    reads_.clear();
    writes_.clear();
    holds_.clear();
    kept_.clear();
    members_.clear();
    has_own_transfer_ = false;
  }

  void recycle() noexcept override {
    if (!owner_->is_own_process()) return abandon(this);
    if (std::exchange(unwaited_, false)) task_.order(origin_);
    if (std::exchange(is_listed_, false)) unlist();
    release();
  }

 private:
  /// Makes the last checks, and holds a CallGuard on every communicator for as long as the launch takes.
  class CallGuards {
   public:
    explicit CallGuards(Batch& batch) : guards_{batch.guards_} {
      const Site& site = batch.calls_.front().op.site;
      if (batch.has_own_transfer_) batch.expect_own_sends_received();
      try {
        for (const auto& member : batch.members_) {
          guards_.emplace_back(*member, batch.name(), site);
          member->engine().check(batch.name(), site);
        }
      } catch (...) {
        guards_.clear();
        throw;
      }
    }
    CallGuards(const CallGuards&) = delete;
    ~CallGuards() { guards_.clear(); }

   private:
    std::vector<typename CommState<B>::CallGuard>& guards_;
  };

  [[nodiscard]] const char* name() const {
    return calls_.size() == 1 ? name_of(calls_.front().op) : "a group";
  }

  void start_from(Stream origin) {
    const CallGuards guards{*this};
    order_after_unwaited(true);
    capture_ = calls_.front().engine->stream_id(calls_.front().stream).capture;
    task_.start(calls_);
    origin_ = origin;
    unwaited_ = is_listed_ = true;
    for (const auto& call : calls_) list(footprint_of(call.op), call.engine);
  }

  /// CommState::rethrow, for all of its communicators.
  [[noreturn, gnu::cold]] void rethrow() const {
    for (const auto& member : members_) member->note_exception();
    members_.front()->rethrow(name(), calls_.front().op.site);
  }

  /// Whether a stream can wait in place of the host. A capture cannot wait for what is outside it, and a
  /// default stream's handle means another stream on each device.
  [[nodiscard]] bool can_order(const Waiter& waiter) const {
    return B::memory == Memory::device && waiter.stream != nullptr && waiter.capture == capture_ &&
           waiter.stream_type == stream_type_name<Stream> &&
           (capture_ != 0 || waiter.device == calls_.front().engine->device());
  }

  void on_last_release() noexcept override {
    clear();
    // This may be the last reference, whose end then destroys this object too.
    const std::shared_ptr<CommState<B>> owner = std::move(owner_);
    owner->add_free_launch(std::unique_ptr<AsyncLaunch>{this});
  }

  /// Keeps a pool from handing out the block that `region` lies in.
  void hold(const Region& region) {
    if (!holds_.empty() && Region{holds_.back()->data(), holds_.back()->bytes()}.overlaps(region)) return;
    if (Block::Hold held = Block::hold(region)) holds_.push_back(std::move(held));
  }

  void add_member(std::shared_ptr<CommState<B>> comm) {
    if (std::find(members_.begin(), members_.end(), comm) == members_.end())
      members_.push_back(std::move(comm));
  }

  CommState<B>& member_with(const Engine* engine) const {
    return **std::find_if(members_.begin(), members_.end(),
                          [&](const auto& member) { return &member->engine() == engine; });
  }

  /// The launch has been waited for, so pools may hand out its buffers again.
  void release_and_check(const char* what, const Site& site) {
    unwaited_ = false;
    if (std::exchange(is_listed_, false)) unlist();
    holds_.clear();
    check(what, site);
  }

  void check(const char* what, const Site& site) const {
    for (const auto& member : members_) member->check(what, site);
  }

  /// NCCL may run the calls of a group in any order.
  void expect_independent(const CommInfo& info, const Op& op) const {
    if (writes_.touches(op.in) || writes_.touches(op.out) || reads_.touches(op.out)) [[unlikely]]
      refuse_dependent(info, op);
  }

  [[noreturn]] void refuse_dependent(const CommInfo& info, const Op& op) const {
    const Op& other =
        std::find_if(calls_.begin(), calls_.end(), [&](const auto& call) {
          return call.op.out.overlaps(op.in) || call.op.out.overlaps(op.out) || call.op.in.overlaps(op.out);
        })->op;
    info.refuse(
        name_of(op), op.site,
        {"a buffer overlaps one of the ", name_of(other), " at ", file_of(other.site), ":", other.site.line(),
         ", and is written; the calls of a group run in any order, so launch one of them first"});
  }

  /// No other rank can match these, so it is known before the launch whether they match.
  void expect_own_sends_received() const {
    for (const auto& member : members_) {
      const CommInfo& info = member->info();
      const auto next = [&](std::size_t index, Kind kind) {
        while (index < calls_.size() &&
               (calls_[index].engine != &member->engine() || calls_[index].op.kind != kind ||
                calls_[index].op.root != info.rank)) {
          ++index;
        }
        return index;
      };
      for (std::size_t send = next(0, Kind::send), recv = next(0, Kind::recv);
           std::min(send, recv) < calls_.size();
           send = next(send + 1, Kind::send), recv = next(recv + 1, Kind::recv)) {
        const Op& first = calls_[std::min(send, recv)].op;
        if (std::max(send, recv) >= calls_.size())
          info.refuse(name_of(first), first.site, {unpaired_own_transfer});
        const Signature sent{calls_[send].op, info.size};
        const Signature expected{calls_[recv].op, info.size};
        if (sent.payload() != expected.payload()) {
          info.refuse(name_of(first), first.site,
                      {"this rank's ", describe(sent), " does not match its own ", describe(expected)});
        }
      }
    }
  }

  std::vector<Call<Engine, Stream>> calls_;
  RegionSet reads_;
  RegionSet writes_;
  std::vector<Block::Hold> holds_;
  std::vector<Allocation> kept_;
  std::vector<std::shared_ptr<CommState<B>>> members_;
  std::vector<typename CommState<B>::CallGuard> guards_;
  std::shared_ptr<CommState<B>> owner_;
  typename Engine::Task task_;
  Stream origin_{};
  bool has_own_transfer_ = false;
  bool unwaited_ = false;  // whether the end of its Work must order `origin_`
  bool is_listed_ = false;
};

}  // namespace tutti::detail
