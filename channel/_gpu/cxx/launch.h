// Putting a plan's calls on a stream, and keeping track of them until the GPU has finished them.
//
// NCCL deadlocks if two ranks' GPUs run its operations in different orders. Two rules prevent that.
// A rank launches only when it knows that its peers are about to launch the same, and each launch
// runs after the one before it, whatever their streams.
#pragma once

#include <chrono>
#include <deque>
#include <mutex>
#include <vector>

#include "api.h"

// Which of a plan's sends and receives to do.
struct Halves {
  bool sends = true;
  bool receives = true;

  bool Include(const Call& call) const {
    if (call.operation == Operation::SEND) return sends;
    if (call.operation == Operation::RECV) return receives;
    return call.operation != Operation::COPY;
  }
};

inline void CallNccl(const Call& call, char* const* buffers, Communicator comm, Stream stream) {
  const char* src = buffers[call.src] + call.src_offset;
  char* dst = buffers[call.dst] + call.dst_offset;
  size_t count = call.count;
  int dtype = call.dtype, op = call.reduce_op, peer = call.peer;
  switch (call.operation) {
    case Operation::SEND:
      return PLATOON_CALL(ncclSend, src, count, dtype, peer, comm, stream);
    case Operation::RECV:
      return PLATOON_CALL(ncclRecv, dst, count, dtype, peer, comm, stream);
    case Operation::ALL_REDUCE:
      return PLATOON_CALL(ncclAllReduce, src, dst, count, dtype, op, comm, stream);
    case Operation::REDUCE:
      return PLATOON_CALL(ncclReduce, src, dst, count, dtype, op, peer, comm, stream);
    case Operation::REDUCE_SCATTER:
      return PLATOON_CALL(ncclReduceScatter, src, dst, count, dtype, op, comm, stream);
    case Operation::BROADCAST:
      return PLATOON_CALL(ncclBroadcast, src, dst, count, dtype, peer, comm, stream);
    case Operation::ALL_GATHER:
      return PLATOON_CALL(ncclAllGather, src, dst, count, dtype, comm, stream);
  }
}

inline void CallNcclAsGroup(const Call* calls, int64_t count, Halves halves, char* const* buffers,
                            Communicator comm, Stream stream) {
  Check("ncclGroupStart", api.ncclGroupStart());
  try {
    for (int64_t index = 0; index < count; ++index) {
      if (halves.Include(calls[index])) CallNccl(calls[index], buffers, comm, stream);
    }
  } catch (const LibraryFailure&) {
    api.ncclGroupEnd();  // The group is a state of this thread, which XLA shares.
    throw;
  }
  Check("ncclGroupEnd", api.ncclGroupEnd());
}

inline void Copy(char* dst, const char* src, size_t bytes, Stream stream) {
  if (bytes && dst != src) PLATOON_CALL(cuMemcpyAsync, dst, src, bytes, stream);
}

class Launcher {
 public:
  void Launch(const Plan& plan, char* const* buffers, Stream stream, Halves halves = {}) {
    const Call* calls = At<Call>(plan.calls);
    bool needs_nccl = false;
    for (int64_t index = 0; index < plan.n_calls; ++index) {
      const Call& call = calls[index];
      needs_nccl |= halves.Include(call);
      if (call.operation == Operation::COPY) {
        const char* src = buffers[call.src] + call.src_offset;
        Copy(buffers[call.dst] + call.dst_offset, src, call.count, stream);
      }
    }
    if (!needs_nccl) return;

    std::lock_guard launching(launch_mutex_);
    if (stopped_) throw LibraryFailure{"ncclCommAbort", 0};
    if (last_done_ && last_stream_ != stream) PLATOON_CALL(cuStreamWaitEvent, stream, last_done_, 0);
    // NCCL can block while it connects to a peer, so the watchdog must see the launch beforehand.
    Event done = Announce(plan, stream);
    Communicator comm = At<ncclComm>(At<Link>(plan.link)->communicator);
    CallNcclAsGroup(calls, plan.n_calls, halves, buffers, comm, stream);
    PLATOON_CALL(cuEventRecord, done, stream);
    last_done_ = done;
    last_stream_ = stream;
    std::lock_guard lock(pending_mutex_);
    pending_.back().is_queued = true;
  }

  // Forgets the finished launches, and describes the oldest of the others.
  Progress Poll() {
    std::lock_guard lock(pending_mutex_);
    int status = ForgetFinished();
    if (pending_.empty()) return {};
    const Pending& oldest = pending_.front();
    Progress progress{oldest.number, oldest.header_site, oldest.link};
    progress.has_begun = api.cuEventQuery(oldest.begun) == 0;
    progress.cuda_error = status == kNotReady ? 0 : status;
    return progress;
  }

  // Refuses all further launches. Returns false if one is stuck inside NCCL, whose communicators
  // must then not be aborted.
  bool Stop() {
    std::unique_lock launching(launch_mutex_, std::chrono::seconds(2));
    if (launching) stopped_ = true;
    return launching.owns_lock();
  }

 private:
  struct Pending {
    int64_t number, header_site, link;
    Event begun, done;
    bool is_queued;  // Until then, `done` still tells of an earlier launch.
  };

  // The watchdog forgets finished launches too, but a fast loop could outrun it.
  static constexpr size_t kManyPending = 256;

  Event Announce(const Plan& plan, Stream stream) {
    std::lock_guard lock(pending_mutex_);
    if (pending_.size() > kManyPending) ForgetFinished();
    Event begun = TakeEvent(), done = TakeEvent();
    PLATOON_CALL(cuEventRecord, begun, stream);
    pending_.push_back({++launches_, plan.header_site, plan.link, begun, done, false});
    return done;
  }

  Event TakeEvent() {
    Event event;
    if (spare_events_.empty()) {
      PLATOON_CALL(cuEventCreate, &event, kWithoutTiming);
    } else {
      event = spare_events_.back();
      spare_events_.pop_back();
    }
    return event;
  }

  // Returns what CUDA says of the first launch that is left.
  int ForgetFinished() {
    while (!pending_.empty() && pending_.front().is_queued) {
      const Pending& oldest = pending_.front();
      if (int status = api.cuEventQuery(oldest.done)) return status;
      spare_events_.push_back(oldest.begun);
      spare_events_.push_back(oldest.done);
      pending_.pop_front();
    }
    return kNotReady;
  }

  std::timed_mutex launch_mutex_;  // Guards the next three.
  bool stopped_ = false;
  Stream last_stream_ = nullptr;
  Event last_done_ = nullptr;  // It may be spare by now, but only a launch records it again.

  std::mutex pending_mutex_;  // Guards the rest.
  int64_t launches_ = 0;
  std::deque<Pending> pending_;
  std::vector<Event> spare_events_;
};

// It is never destroyed, since the watchdog and XLA's threads may outlive static objects.
inline Launcher& launcher = *new Launcher;
