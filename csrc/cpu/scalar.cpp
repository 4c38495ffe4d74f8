// For any CPU: a "vector" of one float.
#include "scalar.h"

namespace mylib {
namespace {

using Vec = float;
using Halves = uint16;
using Bits = uint32;

MYLIB_INLINE void stream(Halves* to, Halves halves) { *to = halves; }
MYLIB_INLINE void finish_streams() {}

MYLIB_INLINE Bits from_bytes(const signed char* from) { return Bits(*from); }
MYLIB_INLINE void to_bytes(Bits bits, signed char* to) { *to = static_cast<signed char>(bits); }
MYLIB_INLINE uint32 largest_in_block(Bits bits) { return bits; }

struct SquareLanes {
  double sum = 0;

  MYLIB_INLINE void add(Vec value) { sum += double(value) * value; }
  MYLIB_INLINE double total() const { return sum; }
};

}  // namespace
}  // namespace mylib

#define MYLIB_VARIANT scalar_kernels
#include "cpu/variant.h"
