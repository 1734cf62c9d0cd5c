// Lets the host's compiler compile CUDA C. It is C++14, whose headers take half the time of later ones.
#include <math.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "tests/gpu/stand_in/entry.hpp"

#undef INFINITY
#define __CUDACC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(items)
#define __shared__ static

extern "C" {
stand_in::Lane* running_lane;
}
#define blockIdx (running_lane->block)
#define threadIdx (running_lane->thread)
#define __syncthreads() running_lane->barrier()

template <class To, class From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline float __int_as_float(int x) { return same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline int min(int a, int b) { return a < b ? a : b; }

inline int atomicCAS(int* place, int expected, int wanted) {
  return std::exchange(*place, *place == expected ? wanted : *place);
}

template <class Function, Function* kernel>
struct Describe;

template <class... Parameters, void (*kernel)(Parameters...)>
struct Describe<void(Parameters...), kernel> {
  template <size_t... I>
  static void unpack(void** arguments, std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(arguments[I])...);
  }

  static void call(void** arguments) { unpack(arguments, std::index_sequence_for<Parameters...>()); }

  static stand_in::Entry entry() {
    return {sizeof...(Parameters), {sizeof(Parameters)...}, {std::is_pointer<Parameters>::value...}, call};
  }
};

#define ENTRY(kernel)                                                           \
  extern "C" {                                                                  \
  stand_in::Entry entry_##kernel = Describe<decltype(kernel), kernel>::entry(); \
  }
