// Runs a plan on a GPU's buffers, for XLA and for eager calls. `channel/_gpu/abi.py` describes the
// records, and writes `records.h`.
//
// The ranks compare headers on the host, and the data's journey is only queued on a stream. So
// nothing here waits for the GPU, except where Python is asked to move the data.

#include <mutex>
#include <vector>

#include "api.h"
#include "launch.h"
#include "messages.h"
#include "started.h"

namespace {

std::mutex busy;  // Guards the next two. MPI and the GPU may use them until the process ends.
StartedCollectives& started = *new StartedCollectives;
Messages& messages = *new Messages;

void RunCollective(Invocation& invocation) {
  const Plan& plan = *At<Plan>(invocation.plan);
  const Link& link = *At<Link>(plan.link);
  RunHeader(plan, Phase::WHOLE);
  if (link.mover == Mover::UNDECIDED) AskPython(Task::CONNECT, invocation);
  if (link.mover == Mover::PYTHON) return AskPython(Task::MOVE, invocation);
  launcher.Launch(plan, At<char*>(invocation.buffers), At<CUstream_st>(invocation.stream));
  CountBytes(plan);
}

void Dispatch(Invocation& invocation) {
  const Plan& plan = *At<Plan>(invocation.plan);
  const CallSite& site = *At<CallSite>(plan.header_site);
  if (site.kind == Kind::REPLICATE) {
    if (!site.compared) AskPython(Task::MOVE, invocation);
  } else if (site.kind == Kind::BARRIER) {
    RunHeader(plan, invocation.phase);
  } else if (site.kind == Kind::MESSAGE) {
    messages.Exchange(invocation);
  } else if (invocation.phase == Phase::START) {
    started.Start(invocation);
  } else if (invocation.phase == Phase::WAIT) {
    started.Wait(invocation);
  } else {
    RunCollective(invocation);
  }
}

}  // namespace

extern "C" {

// Fills in `api`. `find` returns the address that has a name, or null for a missing library.
void platoon_gpu_bind(void* (*find)(const char*)) {
#define PLATOON_BIND(name, ...) api.name = reinterpret_cast<decltype(api.name)>(find(#name));
  PLATOON_LIBRARY_FUNCTIONS(PLATOON_BIND)
  PLATOON_BIND(PyGILState_Ensure)
  PLATOON_BIND(PyGILState_Release)
  PLATOON_BIND(PyErr_Clear)
  PLATOON_BIND(run)
  PLATOON_BIND(hook)
  PLATOON_BIND(state)
}

// Returns 0, or 1 if Python has an exception ready.
int platoon_gpu_execute(Invocation* invocation) {
  // A second thread gets an error and does not wait, since the order of two threads' exchanges
  // could differ between the ranks.
  std::unique_lock lock(busy, std::try_to_lock);
  if (!lock) return api.hook(Task::REPORT_BUSY, invocation);
  try {
    Dispatch(*invocation);
    return 0;
  } catch (const LibraryFailure& failure) {
    invocation->failed_function = reinterpret_cast<int64_t>(failure.function);
    invocation->failed_code = failure.code;
    return api.hook(Task::REPORT_FAILURE, invocation);
  } catch (const Raised&) {
    return 1;
  }
}

// Tries a new communicator: runs calls on a new stream, unseen by the watchdog, and waits for them.
// Returns null, or the name of the function that failed with `code`.
const char* platoon_gpu_try(const Call* calls, int64_t count, char* const* buffers,
                            Communicator comm, int* code) {
  try {
    Stream stream;
    PLATOON_CALL(cuStreamCreateWithPriority, &stream, kNonBlocking, 0);
    CallNcclAsGroup(calls, count, Halves{}, buffers, comm, stream);
    PLATOON_CALL(cuStreamSynchronize, stream);
    return nullptr;
  } catch (const LibraryFailure& failure) {
    *code = failure.code;
    return failure.function;
  }
}

void platoon_gpu_poll(Progress* progress) { *progress = launcher.Poll(); }

int platoon_gpu_stop() { return launcher.Stop(); }

}  // extern "C"

// Eager calls need no jaxlib.
#if __has_include("xla/ffi/api/ffi.h")
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// The arguments are a token, the operands, and the route to follow if there is one. The results
// are a token, the results, and for a message the route that was taken.
ffi::Error OnStream(Stream stream, int64_t plan_address, int64_t phase, ffi::RemainingArgs args,
                    ffi::RemainingRets rets) {
  auto argument = [&](size_t index) { return args.get<ffi::AnyBuffer>(index)->untyped_data(); };
  auto result = [&](size_t index) { return (*rets.get<ffi::AnyBuffer>(index))->untyped_data(); };
  const Plan& plan = *At<Plan>(plan_address);
  bool is_message = At<CallSite>(plan.header_site)->kind == Kind::MESSAGE;
  size_t n_operands = phase == Phase::WAIT ? 0 : plan.n_buffers;
  size_t n_results = rets.size() - 1 - is_message;

  std::vector<void*> buffers(2 * plan.n_buffers);
  for (size_t index = 0; index < n_operands; ++index) buffers[index] = argument(1 + index);
  for (size_t index = 0; index < n_results; ++index) {
    buffers[plan.n_buffers + index] = result(1 + index);
  }
  Invocation invocation{plan_address, phase, reinterpret_cast<int64_t>(stream),
                        reinterpret_cast<int64_t>(buffers.data())};
  if (args.size() > 1 + n_operands) {
    invocation.followed = reinterpret_cast<int64_t>(argument(1 + n_operands));
  }
  if (is_message) invocation.taken = reinterpret_cast<int64_t>(result(1 + n_results));
  if (platoon_gpu_execute(&invocation)) return ffi::Error::Internal("An exchange has failed.");
  return ffi::Error::Success();
}

// XLA's CPU platform has no stream, and uses the buffers as soon as a handler returns. This lets
// the handler run there, against a stand-in for CUDA and NCCL.
ffi::Error WithoutStream(int64_t plan_address, int64_t phase, ffi::RemainingArgs args,
                         ffi::RemainingRets rets) {
  ffi::Error error = OnStream(nullptr, plan_address, phase, args, rets);
  api.cuStreamSynchronize(nullptr);
  return error;
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(platoon_gpu_for_cuda, OnStream,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<Stream>>()
                                  .Attr<int64_t>("plan")
                                  .Attr<int64_t>("phase")
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(platoon_gpu_for_cpu, WithoutStream,
                              ffi::Ffi::Bind()
                                  .Attr<int64_t>("plan")
                                  .Attr<int64_t>("phase")
                                  .RemainingArgs()
                                  .RemainingRets());
#endif
