// The state of the stand-in for the CUDA runtime. It is preloaded, so torch's real CUDA build calls it.
//
// Device memory is host memory. A stream is a queue that runs only when the host waits for it, so every copy is as late
// as CUDA allows. Kernels take their place in the queue and are counted, but compute nothing.
// Functions are declared with only the leading parameters that they use, which the C calling convention allows.
#pragma once

#include <driver_types.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace standin {

// Mirrored by `State` in runtime.py.
struct State {
  int64_t is_eager = 0;                   // streams run their work at once
  int64_t blocks_pageable_downloads = 1;  // as real devices do, though CUDA does not promise it

  int64_t kernels = 0, uploads = 0, downloads = 0, device_copies = 0, replays = 0;
  int64_t host_waits = 0;    // for a device, a stream or an event
  int64_t stream_waits = 0;  // of a stream, for an event
  int64_t event_records = 0, queries = 0;
  int64_t illegal_calls = 0;  // during a capture, or on a stream that was destroyed
  int64_t contexts = 0;       // a bit for each device that has one
  uint64_t kernel_digest = 0;  // of the names of the kernels, in their order
};

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
  std::deque<Work> queue;
  int64_t queued = 0, done = 0;
  int capture = 0;  // the number of the capture that it is in
  bool is_destroyed = false;

  void run_until(int64_t position);
  void finish() { run_until(queued); }
  void push(Work work);
};

// A place in a stream, once it has been recorded.
struct Event {
  Stream* stream = nullptr;
  int64_t position = 0;
  int capture = 0;
};

struct Capture {
  int number = 0;  // 0 between captures
  bool is_global = false, is_invalidated = false;
  Graph* graph = nullptr;
};

struct Runtime {
  std::recursive_mutex mutex;
  State state;
  std::map<cudaStream_t, Stream> streams;
  Capture capture;
};

// It is never destroyed, since tensors die after static destructors have run.
inline Runtime& runtime() {
  static Runtime& only = *new Runtime;
  return only;
}

inline State& state() { return runtime().state; }

inline thread_local int current_device = 0;

// Held for the length of a call. Like CUDA, a call makes a context on the thread's current device.
struct Call : std::lock_guard<std::recursive_mutex> {
  Call() : lock_guard(runtime().mutex) { state().contexts |= 1 << current_device; }
};

Stream& stream_of(cudaStream_t handle);
void finish_all_streams();
cudaError_t launch_kernel(const char* name, cudaStream_t stream);

// Whether this thread may not ask about or wait for any work just now. If so, the capture has failed.
bool breaks_capture();

}  // namespace standin
