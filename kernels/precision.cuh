// The number formats, weights first, as in src/spec/precision.rs.
#pragma once

#include <cstdint>

enum class Precision { kFp4Fp8, kFp8, kFp4, kBf16 };

// In every format, a step along K is one span of the 128-byte swizzle, and one multiplication takes a quarter of it.
constexpr uint32_t kStepBytes = 128;
constexpr uint32_t kSlices = 4;
constexpr uint32_t kSliceBytes = kStepBytes / kSlices;
