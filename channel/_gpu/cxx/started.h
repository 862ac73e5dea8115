// Non-blocking collectives, which run on a stream of their own while the caller's stream computes.
//
// A start queues its header for the host's background thread, and then a vote. It votes for NCCL
// only if the header has come back in time. If all do, all ranks are inside this start at once, so
// it has the same place in every rank's order of launches. Otherwise the data follows the vote
// through the host, in the background too.
#pragma once

#include <map>
#include <vector>

#include "api.h"
#include "launch.h"
#include "patience.h"

// Device memory for the arrays of a collective under way, since the caller's may be reused.
struct Workspace {
  size_t bytes;
  char* memory;
  Event last_use;  // Whoever uses the memory next waits for this event, and then records it.
};

class StartedCollectives {
 public:
  void Start(Invocation& invocation) {
    Plan& plan = *At<Plan>(invocation.plan);
    Link& link = *At<Link>(plan.link);
    Workspace* workspace = link.mover == Mover::PYTHON ? nullptr : Take(plan.workspace_bytes);
    RunHeader(plan, Phase::START);
    bool in_time = workspace && HeadersAgreeInTime(plan, link);
    plan.vote = in_time;
    FrameCopy(plan.vote_frame, plan.vote_words).Run(plan.vote_site, Phase::START);
    if (in_time) {  // All ranks have begun this start, so their votes will not be long.
      RunHeader(plan, Phase::WAIT);
      FrameCopy(plan.vote_frame, plan.vote_words).Run(plan.vote_site, Phase::WAIT);
    }
    if (plan.vote && link.mover == Mover::UNDECIDED) AskPython(Task::CONNECT, invocation);
    if (plan.vote && link.mover == Mover::HANDLER) {
      LaunchAside(plan, *workspace, invocation);
      plan.workspace = reinterpret_cast<int64_t>(workspace);
      return;
    }
    if (workspace) spare_.emplace(workspace->bytes, workspace);
    plan.workspace = 0;
    AskPython(Task::MOVE, invocation);
  }

  void Wait(Invocation& invocation) {
    Plan& plan = *At<Plan>(invocation.plan);
    Workspace* workspace = At<Workspace>(plan.workspace);
    if (!workspace) return AskPython(Task::MOVE, invocation);
    plan.workspace = 0;
    Stream stream = At<CUstream_st>(invocation.stream);
    char* const* buffers = At<char*>(invocation.buffers);
    const Slot* slots = At<Slot>(plan.slots);
    PLATOON_CALL(cuStreamWaitEvent, stream, workspace->last_use, 0);
    for (int64_t index = plan.n_buffers; index < 2 * plan.n_buffers; ++index) {
      Copy(buffers[index], workspace->memory + slots[index].offset, slots[index].bytes, stream);
    }
    PLATOON_CALL(cuEventRecord, workspace->last_use, stream);
    spare_.emplace(workspace->bytes, workspace);
    CountBytes(plan);
  }

 private:
  static constexpr int kHighPriority = -100;  // CUDA takes the highest that the device has.

  static bool HeadersAgreeInTime(const Plan& plan, Link& link) {
    const Request* request = At<Request>(At<CallSite>(plan.header_site)->request);
    auto is_done = [&] { return __atomic_load_n(&request->done, __ATOMIC_ACQUIRE) != 0; };
    return AwaitBriefly(link, is_done) && request->status == Status::OK;
  }

  void LaunchAside(const Plan& plan, Workspace& workspace, const Invocation& invocation) {
    if (!side_stream_) {
      PLATOON_CALL(cuStreamCreateWithPriority, &side_stream_, kNonBlocking, kHighPriority);
    }
    Stream stream = At<CUstream_st>(invocation.stream);
    const Slot* slots = At<Slot>(plan.slots);
    std::vector<char*> buffers;
    for (int64_t index = 0; index < 2 * plan.n_buffers; ++index) {
      buffers.push_back(workspace.memory + slots[index].offset);
    }
    PLATOON_CALL(cuStreamWaitEvent, stream, workspace.last_use, 0);
    for (int64_t index = 0; index < plan.n_buffers; ++index) {
      Copy(buffers[index], At<char*>(invocation.buffers)[index], slots[index].bytes, stream);
    }
    PLATOON_CALL(cuEventRecord, workspace.last_use, stream);
    PLATOON_CALL(cuStreamWaitEvent, side_stream_, workspace.last_use, 0);
    launcher.Launch(plan, buffers.data(), side_stream_);
    PLATOON_CALL(cuEventRecord, workspace.last_use, side_stream_);
  }

  // Returns null if the GPU is out of memory. Workspaces are never freed, which would wait for the
  // GPU. Their sizes are powers of two, so that arrays of changing sizes can share them.
  Workspace* Take(size_t needed) {
    size_t bytes = 256;
    while (bytes < needed) bytes *= 2;
    if (auto found = spare_.find(bytes); found != spare_.end()) {
      Workspace* workspace = found->second;
      spare_.erase(found);
      return workspace;
    }
    Workspace workspace{bytes};
    if (api.cuMemAlloc_v2(&workspace.memory, bytes)) return nullptr;
    PLATOON_CALL(cuEventCreate, &workspace.last_use, kWithoutTiming);
    return new Workspace(workspace);
  }

  Stream side_stream_ = nullptr;
  std::multimap<size_t, Workspace*> spare_;
};
