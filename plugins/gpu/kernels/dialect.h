// All that differs between CUDA C and OpenCL C. A launch is a line of work-groups, each of GROUP items.
//
//   KERNEL   starts a kernel          GLOBAL  marks a pointer to the device's memory
//   DEVICE   starts a helper          SHARED  declares, in a kernel, an array that a group shares
//   UNIFORM  marks a struct argument  LOCAL   marks a pointer to such an array
#ifdef __CUDACC__

#define KERNEL extern "C" __global__ __launch_bounds__(GROUP) void
#define DEVICE static __device__ __forceinline__
#if __CUDA_ARCH__ >= 700
#define UNIFORM const __grid_constant__
#else
#define UNIFORM const
#endif
#define GLOBAL
#define SHARED __shared__
#define LOCAL
#define BARRIER() __syncthreads()
#define GROUP_ID ((int)blockIdx.x)
#define LOCAL_ID ((int)threadIdx.x)
#define INFINITY __int_as_float(0x7f800000)
#define atomic_cmpxchg atomicCAS
#define as_float __uint_as_float
#define as_uint __float_as_uint
#define as_long __double_as_longlong

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

DEVICE float load_half(const void* from, int i) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const ushort*)from)[i]));
  return value;
}

DEVICE void store_half(void* to, int i, float value) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  ((ushort*)to)[i] = bits;
}

#else

#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define DEVICE static inline __attribute__((always_inline))
#define UNIFORM const
#define GLOBAL __global
#define SHARED __local
#define LOCAL __local
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define GROUP_ID ((int)get_group_id(0))
#define LOCAL_ID ((int)get_local_id(0))

DEVICE float load_half(GLOBAL const void* from, int i) { return vload_half(i, (GLOBAL const half*)from); }
DEVICE void store_half(GLOBAL void* to, int i, float value) { vstore_half_rte(value, i, (GLOBAL half*)to); }

#endif
