// Streams and events.
#include "runtime.h"

namespace standin {

void Stream::run_until(int64_t position) {
  while (done < position && !queue.empty()) {
    Work work = std::move(queue.front());
    queue.pop_front();
    work();
    done++;
  }
}

void Stream::push(Work work) {
  if (capture != 0) return runtime().capture.graph->push_back(std::move(work));
  queue.push_back(std::move(work));
  queued++;
  if (state().is_eager) finish();
}

Stream& stream_of(cudaStream_t handle) {
  // Each device has a default stream of its own.
  Stream& stream = runtime().streams[handle ? handle : reinterpret_cast<cudaStream_t>(intptr_t{16} + current_device)];
  state().illegal_calls += stream.is_destroyed;
  return stream;
}

void finish_all_streams() {
  for (auto& [_, stream] : runtime().streams) stream.finish();
}

template <typename Wait>
cudaError_t host_wait(Wait wait) {
  Call call;
  state().host_waits++;
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  wait();
  return cudaSuccess;
}

cudaError_t query(bool has_finished) {
  state().queries++;
  if (breaks_capture()) return cudaErrorStreamCaptureUnsupported;
  return has_finished ? cudaSuccess : cudaErrorNotReady;
}

}  // namespace standin

using namespace standin;

extern "C" {

State* standin_state() { return &state(); }

void standin_catch_up() {
  std::lock_guard lock(runtime().mutex);
  finish_all_streams();
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) {
  *handle = reinterpret_cast<cudaStream_t>(new int64_t);
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle) { return cudaStreamCreate(handle); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle) { return cudaStreamCreate(handle); }

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  Call call;
  stream_of(handle).is_destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Call call;
  return query(stream_of(handle).queue.empty());
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return host_wait([=] { stream_of(handle).finish(); });
}

cudaError_t cudaDeviceSynchronize() { return host_wait(finish_all_streams); }

cudaError_t cudaLaunchHostFunc(cudaStream_t handle, cudaHostFn_t function, void* data) {
  Call call;
  stream_of(handle).push([=] { function(data); });
  return cudaSuccess;
}

cudaError_t cudaEventCreate(Event** event) {
  *event = new Event;
  return cudaSuccess;
}
cudaError_t cudaEventCreateWithFlags(Event** event) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(Event* event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(Event* event, cudaStream_t handle) {
  Call call;
  state().event_records++;
  Stream& stream = stream_of(handle);
  *event = {&stream, stream.queued, stream.capture};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(Event* event, cudaStream_t handle) { return cudaEventRecord(event, handle); }

cudaError_t cudaEventElapsedTime(float* milliseconds) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaEventQuery(Event* event) {
  Call call;
  if (event->capture != 0) {
    state().illegal_calls++;
    return cudaErrorCapturedEvent;
  }
  return query(event->stream == nullptr || event->stream->done >= event->position);
}

cudaError_t cudaEventSynchronize(Event* event) {
  return host_wait([=] {
    if (event->stream != nullptr) event->stream->run_until(event->position);
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, Event* event) {
  Call call;
  state().stream_waits++;
  Stream& stream = stream_of(handle);
  if (event->capture != 0 && event->capture == runtime().capture.number) {
    stream.capture = event->capture;  // it joins the capture
  } else if (event->stream != nullptr && stream.capture != 0) {
    state().illegal_calls++;
    runtime().capture.is_invalidated = true;
    return cudaErrorStreamCaptureIsolation;
  } else if (event->stream != nullptr) {
    stream.push([place = *event] { place.stream->run_until(place.position); });
  }
  return cudaSuccess;
}
}
