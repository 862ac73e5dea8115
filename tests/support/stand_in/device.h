// What the driver's stand-in offers to NCCL's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

struct Stream;

// A place in a stream, which is reached when that many pieces of its work are done.
struct Mark {
  Stream* stream = nullptr;
  uint64_t position = 0;
};

// The stream with this handle, or null if there is none.
Stream* FindStream(void* handle);
// Queues work for the stream's thread, and returns the place after it.
Mark Enqueue(Stream* stream, std::function<void()> work);
// The place after all that is queued so far.
Mark End(Stream* stream);
// Makes the stream's later work wait for the mark.
void EnqueueWait(Stream* stream, Mark mark);

std::string BusId();

// How many calls of ncclGroupStart this thread has not yet ended.
inline thread_local int group_depth = 0;

struct Span {
  char* data = nullptr;
  size_t size = 0;

  bool Overlaps(Span other) const {
    return size && other.size && data < other.data + other.size && other.data < data + size;
  }
};
