// Launching kernels, which compute nothing: torch's own, and cuBLAS's products. There is no cuDNN, cuSOLVER or NCCL.
#include <string_view>
#include <unordered_map>

#include "runtime.h"

using namespace standin;

namespace {

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Configuration next_launch;
thread_local cudaStream_t blas_stream;
int any_handle;

auto& kernel_names() {
  static auto& by_function = *new std::unordered_map<const void*, const char*>;
  return by_function;
}

cudaError_t launch(const void* function, cudaStream_t stream) {
  auto named = kernel_names().find(function);
  return launch_kernel(named == kernel_names().end() ? "unnamed" : named->second, stream);
}

}  // namespace

cudaError_t standin::launch_kernel(const char* name, cudaStream_t handle) {
  Call call;
  state().kernels++;
  state().kernel_digest = state().kernel_digest * 31 + std::hash<std::string_view>()(name);
  stream_of(handle).push([] {});
  return cudaSuccess;
}

extern "C" {

// What nvcc's generated code calls, as a library is loaded and at each <<<launch>>>.

void* __cudaRegisterFatBinary() { return &any_handle; }
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const void* function, char*, const char* name) { kernel_names()[function] = name; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  *stream = next_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(function, stream);
}
cudaError_t __cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(function, stream);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* configuration, const void* function) {
  return launch(function, configuration->stream);
}

cudaError_t cudaFuncSetAttribute() { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->ptxVersion = attributes->binaryVersion = 80;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) {
  *blocks = 2;
  return cudaSuccess;
}

// cuBLAS. Each function returns 0 for success.

#define MAKES_A_HANDLE(name) \
  int name(void** handle) {  \
    *handle = &any_handle;   \
    return 0;                \
  }
MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cublasLtMatmulDescCreate)
MAKES_A_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_A_HANDLE(cublasLtMatrixLayoutCreate)

#define DOES_NOTHING(name) \
  int name() { return 0; }
DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasGetMathMode)
DOES_NOTHING(cublasGetPointerMode_v2)
DOES_NOTHING(cublasLtMatmulDescDestroy)
DOES_NOTHING(cublasLtMatmulDescSetAttribute)
DOES_NOTHING(cublasLtMatmulPreferenceDestroy)
DOES_NOTHING(cublasLtMatmulPreferenceSetAttribute)
DOES_NOTHING(cublasLtMatrixLayoutDestroy)
DOES_NOTHING(cublasLtMatrixLayoutSetAttribute)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetWorkspace_v2)

#define MULTIPLIES(name) \
  int name() { return launch_kernel(#name, blas_stream); }
MULTIPLIES(cublasDgemm_v2)
MULTIPLIES(cublasDgemmStridedBatched)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemv_v2)

int cublasSetStream_v2(void*, cudaStream_t stream) {
  blas_stream = stream;
  return 0;
}

using Any = void*;

int cublasLtMatmul(Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, Any, size_t, cudaStream_t stream) {
  return launch_kernel("cublasLtMatmul", stream);
}

int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int* found) {
  *found = 1;
  return 0;
}
}
