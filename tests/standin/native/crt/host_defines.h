// NVIDIA's wheels have driver_types.h but not this header, which it includes. Host code needs only these of it.
#pragma once

#define __host__
#define __device__
#define __device_builtin__
#define CUDARTAPI
#define CUDART_CB
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
