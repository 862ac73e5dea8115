// NCCL's types, and its arithmetic on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

// The 8-bit floats are left out.
enum Type { kInt8, kUint8, kInt32, kUint32, kInt64, kUint64, kHalf, kFloat, kDouble, kBfloat16 };
enum Op { kSum, kProd, kMax, kMin, kAvg };
constexpr size_t kTypeSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

// A float of 16 bits, for which g++ has no type before version 12.
template <int kFractionBits>
struct ShortFloat {
  static constexpr int kOne = 1 << kFractionBits, kInfinity = 0x8000 - kOne;
  static constexpr int kMinExponent = 2 - (1 << (14 - kFractionBits));
  uint16_t bits;

  ShortFloat(float x) {
    int magnitude = std::isnan(x) ? 0x7FFF : kInfinity;
    if (std::isfinite(x)) {
      int exponent = std::max(std::ilogb(x), kMinExponent);
      int significand = std::nearbyint(std::ldexp(std::fabs(x), kFractionBits - exponent));
      magnitude = std::min((exponent - kMinExponent) * kOne + significand, kInfinity);
    }
    bits = magnitude | (std::signbit(x) ? 0x8000 : 0);
  }

  operator float() const {
    int magnitude = bits & 0x7FFF, steps = std::max(magnitude / kOne - 1, 0);
    float x = std::ldexp(float(magnitude - steps * kOne), steps + kMinExponent - kFractionBits);
    if (magnitude >= kInfinity) x = magnitude == kInfinity ? INFINITY : NAN;
    return bits & 0x8000 ? -x : x;
  }
};

template <typename T>
T Combine(int op, T a, T b) {
  if (op == kSum || op == kAvg) return a + b;
  if (op == kProd) return a * b;
  if (a != a) return b;  // Max and min drop NaN, as CUDA's fmax and fmin do.
  if (op == kMax) return b > a ? b : a;
  return b < a ? b : a;
}

// `out` may be one of the parts. NCCL promises no order, so this takes the one least expected.
template <typename T>
void ReduceAs(int op, const std::vector<const char*>& parts, size_t count, char* out, bool wrong) {
  int ranks = parts.size();
  for (size_t i = 0; i < count; ++i) {
    T total = reinterpret_cast<const T*>(parts.back())[i];
    for (int rank = ranks - 2; rank >= 0; --rank) {
      total = Combine(op, total, reinterpret_cast<const T*>(parts[rank])[i]);
    }
    if (op == kAvg) total = total / ranks;
    if (op == kSum && wrong) total = total + 1;
    reinterpret_cast<T*>(out)[i] = total;
  }
}

// By type.
constexpr decltype(&ReduceAs<float>) kReduce[] = {
    ReduceAs<int8_t>,  ReduceAs<uint8_t>,  ReduceAs<int32_t>,        ReduceAs<uint32_t>,
    ReduceAs<int64_t>, ReduceAs<uint64_t>, ReduceAs<ShortFloat<10>>, ReduceAs<float>,
    ReduceAs<double>,  ReduceAs<ShortFloat<7>>,
};
