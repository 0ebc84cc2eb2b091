// Two devices that describe themselves as an A100 does, and the few functions of the driver that torch calls.
#include <dlfcn.h>

#include <climits>
#include <cstring>

#include "runtime.h"

using namespace standin;

namespace {

constexpr int kDevices = 2, kVersion = 13000, kComputeCapability = 8, kMultiprocessors = 108;

cudaError_t answer(int* destination, int value) {
  *destination = value;
  return cudaSuccess;
}

int succeed() { return 0; }

}  // namespace

extern "C" {

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kVersion); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, kDevices); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaDeviceCanAccessPeer(int* can) { return answer(can, 0); }

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  Call makes_a_context;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device) {
  *device = {};
  std::strcpy(device->name, "stand-in");
  device->major = kComputeCapability;
  device->totalGlobalMem = size_t{16} << 30;
  device->multiProcessorCount = kMultiprocessors;
  device->warpSize = 32;
  device->maxBlocksPerMultiProcessor = 32;
  device->maxThreadsPerMultiProcessor = 2048;
  device->maxThreadsPerBlock = device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024;
  device->maxThreadsDim[2] = 64;
  device->maxGridSize[0] = INT_MAX;
  device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->regsPerBlock = device->regsPerMultiprocessor = 65536;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = 163 << 10;
  device->sharedMemPerMultiprocessor = 164 << 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, kComputeCapability);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, 0);
    case cudaDevAttrMultiProcessorCount: return answer(value, kMultiprocessors);
    case cudaDevAttrMaxGridDimX: return answer(value, INT_MAX);
    default: return answer(value, 1 << 16);  // ample for any other limit
  }
}

// Torch asks the runtime for the driver's functions by name. Those that are not here do nothing.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* ours = dlsym(RTLD_DEFAULT, name);
  *function = ours != nullptr ? ours : reinterpret_cast<void*>(succeed);
  if (result != nullptr) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

int cuInit() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuDeviceGet(int* device, int index) { return answer(device, index); }

int cuCtxGetCurrent(void** context) {
  *context = &runtime();
  return 0;
}
int cuDevicePrimaryCtxRetain(void** context) { return cuCtxGetCurrent(context); }

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  return answer(is_active, state().contexts >> device & 1);
}
}
