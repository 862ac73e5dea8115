// The CUDA driver's streams, events and memory, on the host. A stream is a thread with a queue.
//
// It differs from the driver in two ways. Every thread starts with the one context current. And it
// cannot tell pageable memory from the device's, so every copy is asynchronous.
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <set>
#include <thread>

#include "controls.h"
#include "device.h"

struct Stream {
  bool blocking;  // It takes turns with the null stream.
  std::deque<std::function<void()>> queue;
  uint64_t queued = 0, done = 0;
  std::condition_variable has_work, progressed;
};

namespace {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotReady = 600,
};
constexpr unsigned kNonBlocking = 1;
constexpr uintptr_t kLegacyStream = 1;

char the_context;
thread_local void* current_context = &the_context;

std::mutex mutex;  // Guards all streams, events and allocations.
auto& streams = *new std::set<Stream*>;
auto& events = *new std::set<Mark*>;
auto& allocations = *new std::map<void*, size_t>;
Stream* null_stream;

void Serve(Stream* stream) {
  std::unique_lock lock(mutex);
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    auto work = std::move(stream->queue.front());
    stream->queue.pop_front();
    lock.unlock();
    work();
    work = nullptr;
    lock.lock();
    ++stream->done;
    stream->progressed.notify_all();
  }
}

// The caller of these three holds the mutex.
Stream* NewStream(bool blocking) {
  auto* stream = new Stream{blocking};
  streams.insert(stream);
  std::thread(Serve, stream).detach();
  return stream;
}

bool Reached(Mark mark) { return !mark.stream || mark.stream->done >= mark.position; }

Mark Push(Stream* stream, std::function<void()> work) {
  stream->queue.push_back(std::move(work));
  stream->has_work.notify_one();
  return {stream, ++stream->queued};
}

void Wait(Mark mark) {
  std::unique_lock lock(mutex);
  while (!Reached(mark)) mark.stream->progressed.wait(lock);
}

bool IsEvent(Mark* event) {
  std::lock_guard lock(mutex);
  return events.count(event);
}

Mark LastRecord(Mark* event) {
  std::lock_guard lock(mutex);
  return *event;
}

// Whether the span starts in memory from cuMemAlloc and runs past its end.
bool Overruns(Span span) {
  std::lock_guard lock(mutex);
  auto next = allocations.upper_bound(span.data);
  if (next == allocations.begin()) return false;
  auto [start, size] = *--next;
  char* end = static_cast<char*>(start) + size;
  return span.data < end && span.data + span.size > end;
}

// Counts a call that needs a context, and checks for one.
int Enter(const char* function) {
  Count(function);
  if (!current_context) return Refuse(kInvalidContext, "%s: no context is current", function);
  return kSuccess;
}

int Enter(const char* function, void* stream) {
  if (int error = Enter(function)) return error;
  if (!FindStream(stream)) return Refuse(kInvalidHandle, "%s: %p is no stream", function, stream);
  return kSuccess;
}

void EnqueueDelayed(void* stream, std::function<void()> work) {
  Enqueue(FindStream(stream), [work, seconds = delay_seconds.load()] {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    work();
  });
}

}  // namespace

Stream* FindStream(void* handle) {
  std::lock_guard lock(mutex);
  if (!handle || reinterpret_cast<uintptr_t>(handle) == kLegacyStream) {
    if (!null_stream) null_stream = NewStream(true);
    return null_stream;
  }
  auto* stream = static_cast<Stream*>(handle);
  return streams.count(stream) ? stream : nullptr;
}

Mark End(Stream* stream) {
  std::lock_guard lock(mutex);
  for (Stream* other : streams) {
    bool one_is_null = (stream == null_stream) != (other == null_stream);
    Mark mark{other, other->queued};
    if (one_is_null && stream->blocking && other->blocking && !Reached(mark)) {
      Push(stream, [mark] { Wait(mark); });
    }
  }
  return {stream, stream->queued};
}

Mark Enqueue(Stream* stream, std::function<void()> work) {
  End(stream);  // For the turns with the null stream.
  std::lock_guard lock(mutex);
  return Push(stream, std::move(work));
}

void EnqueueWait(Stream* stream, Mark mark) {
  if (mark.stream && mark.stream != stream) Enqueue(stream, [mark] { Wait(mark); });
}

std::string BusId() {
  if (const char* chosen = getenv("STAND_IN_BUS_ID")) return chosen;
  char id[32];
  snprintf(id, sizeof id, "%04X:%02X:00.0", getpid() >> 8, getpid() & 0xFF);
  return id;
}

EXPORT int cuCtxGetCurrent(void** context) {
  Count(__func__);
  *context = current_context;
  return kSuccess;
}

EXPORT int cuCtxSetCurrent(void* context) {
  Count(__func__);
  if (context && context != &the_context) {
    return Refuse(kInvalidContext, "cuCtxSetCurrent: %p is no context", context);
  }
  current_context = context;
  return kSuccess;
}

EXPORT int cuCtxGetDevice(int* device) {
  if (int error = Enter(__func__)) return error;
  *device = 0;
  return kSuccess;
}

EXPORT int cuDeviceGetPCIBusId(char* id, int length, int device) {
  Count(__func__);
  if (device != 0) return Refuse(kInvalidDevice, "cuDeviceGetPCIBusId: no device %d", device);
  if (length <= 0) return Refuse(kInvalidValue, "cuDeviceGetPCIBusId: the length is %d", length);
  snprintf(id, length, "%s", BusId().c_str());
  return kSuccess;
}

EXPORT int cuStreamCreateWithPriority(void** stream, unsigned flags, int /* priority */) {
  if (int error = Enter(__func__)) return error;
  if (flags > kNonBlocking) return Refuse(kInvalidValue, "%s: bad flags %u", __func__, flags);
  std::lock_guard lock(mutex);
  *stream = NewStream(flags != kNonBlocking);
  return kSuccess;
}

EXPORT int cuStreamWaitEvent(void* stream, Mark* event, unsigned flags) {
  if (int error = Enter(__func__, stream)) return error;
  if (!IsEvent(event)) return Refuse(kInvalidHandle, "%s: %p is no event", __func__, event);
  if (flags) return Refuse(kInvalidValue, "%s: bad flags %u", __func__, flags);
  EnqueueWait(FindStream(stream), LastRecord(event));
  return kSuccess;
}

EXPORT int cuStreamSynchronize(void* stream) {
  if (int error = Enter(__func__, stream)) return error;
  if (group_depth) return Refuse(kInvalidValue, "%s: an NCCL group is still open", __func__);
  Wait(End(FindStream(stream)));
  return kSuccess;
}

EXPORT int cuEventCreate(Mark** event, unsigned /* flags */) {
  if (int error = Enter(__func__)) return error;
  std::lock_guard lock(mutex);
  events.insert(*event = new Mark);
  return kSuccess;
}

EXPORT int cuEventRecord(Mark* event, void* stream) {
  if (int error = Enter(__func__, stream)) return error;
  if (!IsEvent(event)) return Refuse(kInvalidHandle, "%s: %p is no event", __func__, event);
  Mark end = End(FindStream(stream));
  std::lock_guard lock(mutex);
  *event = end;
  return kSuccess;
}

EXPORT int cuEventQuery(Mark* event) {
  Count(__func__);
  if (!IsEvent(event)) return Refuse(kInvalidHandle, "%s: %p is no event", __func__, event);
  std::lock_guard lock(mutex);
  return Reached(*event) ? kSuccess : kNotReady;
}

EXPORT int cuMemAlloc_v2(void** memory, size_t size) {
  if (int error = Enter(__func__)) return error;
  if (!size) return Refuse(kInvalidValue, "cuMemAlloc: the size is 0");
  if (posix_memalign(memory, 256, size)) return kOutOfMemory;
  memset(*memory, 0xFF, size);  // NaN, for whoever reads it too early.
  std::lock_guard lock(mutex);
  allocations[*memory] = size;
  return kSuccess;
}

// Like the driver's, it first waits for all streams. So it hangs while NCCL does.
EXPORT int cuMemFree_v2(void* memory) {
  if (int error = Enter(__func__)) return error;
  if (!memory) return kSuccess;
  std::unique_lock lock(mutex);
  if (!allocations.erase(memory)) {
    return Refuse(kInvalidValue, "cuMemFree: %p is not allocated", memory);
  }
  std::deque<Mark> ends;
  for (Stream* stream : streams) ends.push_back({stream, stream->queued});
  lock.unlock();
  for (Mark end : ends) Wait(end);
  free(memory);
  return kSuccess;
}

EXPORT int cuMemcpyAsync(char* to, char* from, size_t size, void* stream) {
  if (int error = Enter(__func__, stream)) return error;
  if (!size) return kSuccess;
  if (!to || !from || Overruns({to, size}) || Overruns({from, size})) {
    return Refuse(kInvalidValue, "cuMemcpyAsync: no %zu bytes at %p and %p", size, to, from);
  }
  if (to != from && Span{to, size}.Overlaps({from, size})) {
    return Refuse(kInvalidValue, "cuMemcpyAsync: the buffers overlap");
  }
  EnqueueDelayed(stream, [=] { memmove(to, from, size); });
  return kSuccess;
}

EXPORT int cuMemsetD32Async(char* to, uint32_t value, size_t count, void* stream) {
  if (int error = Enter(__func__, stream)) return error;
  if (!count) return kSuccess;
  if (!to || reinterpret_cast<uintptr_t>(to) % 4 || Overruns({to, 4 * count})) {
    return Refuse(kInvalidValue, "cuMemsetD32Async: no %zu aligned words at %p", count, to);
  }
  EnqueueDelayed(stream, [=] { std::fill_n(reinterpret_cast<uint32_t*>(to), count, value); });
  return kSuccess;
}

EXPORT int cuGetErrorString(int error, const char** text) {
  Count(__func__);
  switch (error) {
    case kSuccess: *text = "no error"; break;
    case kInvalidValue: *text = "invalid argument"; break;
    case kOutOfMemory: *text = "out of memory"; break;
    case kInvalidDevice: *text = "invalid device ordinal"; break;
    case kInvalidContext: *text = "invalid device context"; break;
    case kInvalidHandle: *text = "invalid resource handle"; break;
    case kNotReady: *text = "device not ready"; break;
    default: *text = nullptr;
  }
  return *text ? kSuccess : kInvalidValue;
}

EXPORT void standInInject(Fault chosen) { fault = chosen; }

EXPORT void standInDelay(double seconds) { delay_seconds = seconds; }

EXPORT int standInCount(const char* name) {
  std::lock_guard lock(counts_mutex);
  return counts[name];
}
