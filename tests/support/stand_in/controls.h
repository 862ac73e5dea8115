// What a test sets and reads: the fault, the delay and the counts.
#pragma once

#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <map>
#include <mutex>
#include <string>

#define EXPORT extern "C" __attribute__((visibility("default")))

enum class Fault { kNone, kAsyncError, kHang, kWrongSums, kInitFails, kInitHangs };

inline std::atomic<Fault> fault{Fault::kNone};
inline std::atomic<double> delay_seconds{0};

// Shared objects are never destroyed, here or in the other files: streams may still run at exit.
inline std::mutex counts_mutex;
inline auto& counts = *new std::map<std::string, int>;

inline void Count(const char* name) {
  std::lock_guard lock(counts_mutex);
  ++counts[name];
}

// Prints the reason and returns `code`.
__attribute__((format(printf, 2, 3))) inline int Refuse(int code, const char* format, ...) {
  char reason[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  fprintf(stderr, "stand-in: %s\n", reason);
  Count("refusals");
  return code;
}
