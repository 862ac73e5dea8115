// All that the handler calls outside itself. Python supplies the addresses, so that compiling needs
// no CUDA toolkit, no NCCL and no MPI.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "records.h"

using Context = struct CUctx_st*;
using Stream = struct CUstream_st*;
using Event = struct CUevent_st*;
using Communicator = struct ncclComm*;

constexpr int kNotReady = 600;         // CUDA_ERROR_NOT_READY
constexpr unsigned kNonBlocking = 1;   // CU_STREAM_NON_BLOCKING
constexpr unsigned kWithoutTiming = 2; // CU_EVENT_DISABLE_TIMING

// Each function, with its parameters. All of them return an int, which is 0 for success.
#define PLATOON_LIBRARY_FUNCTIONS(X)                                              \
  X(cuStreamCreateWithPriority, Stream*, unsigned, int)                           \
  X(cuStreamWaitEvent, Stream, Event, unsigned)                                   \
  X(cuStreamSynchronize, Stream)                                                  \
  X(cuEventCreate, Event*, unsigned)                                              \
  X(cuEventRecord, Event, Stream)                                                 \
  X(cuEventQuery, Event)                                                          \
  X(cuMemAlloc_v2, char**, size_t)                                                \
  X(cuMemcpyAsync, void*, const void*, size_t, Stream)                            \
  X(cuMemsetD32Async, void*, unsigned, size_t, Stream)                            \
  X(ncclGroupStart)                                                               \
  X(ncclGroupEnd)                                                                 \
  X(ncclSend, const void*, size_t, int, int, Communicator, Stream)                \
  X(ncclRecv, void*, size_t, int, int, Communicator, Stream)                      \
  X(ncclAllReduce, const void*, void*, size_t, int, int, Communicator, Stream)    \
  X(ncclReduce, const void*, void*, size_t, int, int, int, Communicator, Stream)  \
  X(ncclReduceScatter, const void*, void*, size_t, int, int, Communicator, Stream) \
  X(ncclBroadcast, const void*, void*, size_t, int, int, Communicator, Stream)    \
  X(ncclAllGather, const void*, void*, size_t, int, Communicator, Stream)

struct Api {
#define PLATOON_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  PLATOON_LIBRARY_FUNCTIONS(PLATOON_DECLARE)
  int (*PyGILState_Ensure)();
  void (*PyGILState_Release)(int);
  void (*PyErr_Clear)();
  int64_t (*run)(int64_t site, Frame* frame, int64_t phase);  // The host's transports.
  int (*hook)(int64_t task, Invocation* invocation);
  const State* state;
};

inline Api api;

// A library's function has failed.
struct LibraryFailure {
  const char* function;
  int code;
};

// Python has an exception ready for the caller.
struct Raised {};

inline void Check(const char* function, int code) {
  if (code) throw LibraryFailure{function, code};
}

#define PLATOON_CALL(name, ...) Check(#name, api.name(__VA_ARGS__))

// The object at an address that a record holds.
template <typename T>
T* At(int64_t address) {
  return reinterpret_cast<T*>(address);
}

inline void AskPython(int64_t task, Invocation& invocation) {
  if (api.hook(task, &invocation)) throw Raised{};
}

// The transports write to a frame, so each call gets a copy of the plan's.
class FrameCopy {
 public:
  FrameCopy(int64_t frame, int64_t words)
      : words_(At<int64_t>(frame), At<int64_t>(frame) + words) {}

  Frame* operator->() { return reinterpret_cast<Frame*>(words_.data()); }

  // Runs an exchange on the host.
  void Run(int64_t site, int64_t phase) {
    if (!api.run(site, operator->(), phase)) return;
    // The exception is set on this thread, and Python has kept it elsewhere too.
    int gil = api.PyGILState_Ensure();
    api.PyErr_Clear();
    api.PyGILState_Release(gil);
    throw Raised{};
  }

 private:
  std::vector<int64_t> words_;
};

inline void RunHeader(const Plan& plan, int64_t phase) {
  FrameCopy(plan.header_frame, plan.header_words).Run(plan.header_site, phase);
}

inline void CountBytes(const Plan& plan) {
  Counter* counter = At<Counter>(At<CallSite>(plan.header_site)->counter);
  counter->bytes += plan.bytes;
  if (counter->span) At<Span>(counter->span)->bytes += plan.bytes;
}
