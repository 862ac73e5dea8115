// Waiting briefly for other ranks, in an exchange that must not depend on their coming.
//
// A start and a send never block, but NCCL can be used only if the other side is there. So they
// wait a moment, and go through the host if it is not. In a program whose ranks are never there at
// the same time, that moment shrinks to 1.6 ms.
#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include "api.h"

constexpr std::chrono::microseconds kMostPatience{100'000};
constexpr int64_t kMostLateness = 6;  // Each unit halves the patience.

// Polls until `has_come` is true or the link's patience ends, and returns which it was.
template <typename Condition>
bool AwaitBriefly(Link& link, Condition has_come) {
  using Clock = std::chrono::steady_clock;
  auto limit = Clock::now() + kMostPatience / (1 << link.lateness);
  while (!has_come()) {
    if (Clock::now() > limit) {
      link.lateness = std::min(link.lateness + 2, kMostLateness);
      return false;
    }
    std::this_thread::yield();
  }
  link.lateness = std::max<int64_t>(link.lateness - 1, 0);
  return true;
}
