// Capturing and replaying graphs. One capture runs at a time, and a replay runs its work in the order of capture.
#include <utility>

#include "runtime.h"

using namespace standin;

namespace {
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
int captures_so_far = 0;
}  // namespace

bool standin::breaks_capture() {
  Capture& capture = runtime().capture;
  if (!capture.is_global || thread_mode == cudaStreamCaptureModeRelaxed) return false;
  state().illegal_calls++;
  capture.is_invalidated = true;
  return true;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Call call;
  runtime().capture = {++captures_so_far, mode == cudaStreamCaptureModeGlobal, false, new Graph};
  stream_of(handle).capture = captures_so_far;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, Graph** graph) {
  Call call;
  for (auto& [_, stream] : runtime().streams) stream.capture = 0;
  Capture ended = std::exchange(runtime().capture, {});
  *graph = ended.graph;
  return ended.is_invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  Call call;
  *status = stream_of(handle).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, uint64_t* id, Graph** graph) {
  Call call;
  if (id != nullptr) *id = stream_of(handle).capture;
  if (graph != nullptr) *graph = runtime().capture.graph;
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaGraphGetNodes(Graph* graph, void*, size_t* count) {
  *count = graph->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph) {
  *executable = new Graph(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(Graph* executable, cudaStream_t handle) {
  Call call;
  state().replays++;
  for (const Work& work : *executable) stream_of(handle).push(work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(Graph* graph) {
  delete graph;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(Graph* executable) { return cudaGraphDestroy(executable); }
}
