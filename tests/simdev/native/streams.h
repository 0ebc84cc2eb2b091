// Streams are queues of work that run only when the test says so, or when something waits for them.
#pragma once

#include <Python.h>
#include <c10/core/Stream.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;

// Mirrored by `State` in device.py. As the switches start, every copy does all its work in the stream's order.
struct State {
  int64_t pins_results = 1;               // to("cpu", non_blocking=True) lands in pinned memory
  int64_t stages_pageable_uploads = 0;    // their source is copied aside at once
  int64_t blocks_pageable_downloads = 0;  // whatever their flag says
  int64_t gathers_on_host = 0;            // a source that no single memcpy can send is made contiguous at once
  int64_t casts_blocking_on_host = 0, casts_non_blocking_on_host = 0;
  int64_t can_query_streams = 1;

  int64_t dangling = 0;  // copies that were skipped because their host memory had gone
  int64_t events = 0, records = 0, queries = 0;
  int64_t waits = 0;           // of the host, for a device, stream or event
  int64_t stream_waits = 0;    // of a stream, for an event
  int64_t illegal_calls = 0;   // queries and waits during a capture
  int64_t kernels = 0;         // launched; copies are not among them
  int64_t faults = 0;          // kernels that raised, which stands for a device-side assert
  int64_t readbacks = 0;       // copies to the host, other than those inside a kernel
  int64_t shares = 0;          // calls of record_stream
  int64_t contexts = 0;        // a bit for each device that was current while an event was recorded
  int64_t device_bytes = 0;    // in use
  int64_t reserved_bytes = 0;  // in use or cached, and so the peak
};
inline State state;

// Tensors can die after static destructors have run, so what they need is never destroyed.
template <typename T>
T& immortal() {
  static T& value = *new T;
  return value;
}

// Never waited for with the GIL: its holder needs the GIL whenever it shares a tensor that Python knows.
struct Lock : std::unique_lock<std::recursive_mutex> {
  Lock() : unique_lock(immortal<std::recursive_mutex>(), std::try_to_lock) {
    if (owns_lock()) return;
    PyThreadState* thread = Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    lock();
    if (thread != nullptr) PyEval_RestoreThread(thread);
  }
};

struct Queue {
  std::deque<std::function<void()>> work;
  uint64_t issued = 0, done = 0;
  bool capturing = false;

  void push(std::function<void()> task) {
    if (capturing) return;  // captured work goes into a graph, which is never replayed here
    work.push_back(std::move(task));
    issued++;
  }

  void run_until(uint64_t count) {
    while (done < count && !work.empty()) {
      auto task = std::move(work.front());
      work.pop_front();
      task();
      done++;
    }
  }
};

inline auto& queues() { return immortal<std::map<std::pair<int, c10::StreamId>, Queue>>(); }

inline thread_local bool is_inside_kernel = false;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_ids[kDevices] = {};

inline c10::DeviceIndex index_of(c10::Device device) { return device.has_index() ? device.index() : current_device; }

inline c10::Stream make_stream(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, device), id);
}

inline c10::Stream current_stream(c10::DeviceIndex device = current_device) {
  return make_stream(device, current_ids[device]);
}

inline Queue& queue_of(const c10::Stream& stream) { return queues()[{index_of(stream.device()), stream.id()}]; }

// A point in a queue: what a recorded event stands for.
struct Mark {
  Queue* queue;
  uint64_t position;
  bool captured;

  explicit Mark(Queue& queue) : queue(&queue), position(queue.issued), captured(queue.capturing) {}
  explicit Mark(const c10::Stream& stream) : Mark(queue_of(stream)) {}
  bool reached() const { return queue->done >= position; }
  void reach() const { queue->run_until(position); }
};

inline void order_after(const c10::Stream& stream, Mark mark) {
  queue_of(stream).push([mark] { mark.reach(); });
}

// As in CUDA's default capture mode, the host may not ask about any stream while one is captured.
inline void check_may_ask(bool about_captured_event = false) {
  bool illegal = about_captured_event;
  for (auto& [_, queue] : queues()) illegal |= queue.capturing;
  state.illegal_calls += illegal;
  TORCH_CHECK(!illegal, "operation not permitted when stream is capturing");
}

}  // namespace sim
