// What torch asks of an accelerator: devices, streams, events and graph capture.
#pragma once

#include <ATen/core/GraphImplInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace sim {

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = index_of(device); }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(index_of(device) < kDevices, "there is no device ", device);
    uncheckedSetDevice(device);
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(index_of(device)); }
  c10::Stream getDefaultStream(c10::Device device) const override { return make_stream(index_of(device), 0); }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last_id = 0;
    return make_stream(index_of(device), ++last_id);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    c10::DeviceIndex device = index_of(stream.device());
    return make_stream(device, std::exchange(current_ids[device], stream.id()));
  }

  bool isStreamCapturing(const c10::Stream& stream) const override {
    Lock lock;
    return queue_of(stream).capturing;
  }

  bool queryStream(const c10::Stream& stream) const override {
    Lock lock;
    TORCH_CHECK(state.can_query_streams, "Backend doesn't support querying streams.");
    return query(Mark(stream));
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    Lock lock;
    wait(Mark(stream));
  }

  void synchronizeDevice(const c10::DeviceIndex index) const override {
    Lock lock;
    check_may_ask();
    state.waits++;
    for (auto& [key, queue] : queues()) {
      if (key.first == (index < 0 ? current_device : index)) Mark(queue).reach();
    }
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex device, c10::EventFlag) const override {
    Lock lock;
    TORCH_CHECK(device == -1 || device == stream.device_index(), "the event belongs to another device");
    state.records++;
    state.contexts |= 1 << current_device;  // CUDA's version ends by setting that device, which makes a context on it
    state.events += *event == nullptr;
    delete static_cast<Mark*>(std::exchange(*event, new Mark(stream)));
  }

  void block(void* event, const c10::Stream& stream) const override {
    Lock lock;
    state.stream_waits++;
    if (event != nullptr) order_after(stream, *static_cast<Mark*>(event));
  }

  bool queryEvent(void* event) const override {
    Lock lock;
    return event == nullptr || query(*static_cast<Mark*>(event));
  }

  void synchronizeEvent(void* event) const override {
    Lock lock;
    if (event != nullptr) wait(*static_cast<Mark*>(event));
  }

  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Mark*>(event); }

 private:
  static bool query(Mark mark) {
    check_may_ask(mark.captured);
    state.queries++;
    return mark.reached();
  }

  static void wait(Mark mark) {
    check_may_ask(mark.captured);
    state.waits++;
    mark.reach();
  }
};

inline void resize_storage(const c10::Storage& storage, size_t size) {
  Lock lock;
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_allocator().allocate(size);
  if (size_t kept = std::min(size, storage.nbytes())) {
    queue_of(current_stream()).push([to = fresh.get(), from = storage.data(), kept] { std::memmove(to, from, kept); });
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override { resize_storage(storage, size); }

  bool isPinnedPtr(const void* pointer) const override {
    Lock lock;
    return host_memory().is_pinned(pointer);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    return state.pins_results ? &pinned_allocator() : c10::GetCPUAllocator();
  }
};

inline void set_capturing(bool capturing) {
  Lock lock;
  queue_of(current_stream()).capturing = capturing;
}

// Enough of torch.accelerator.Graph to begin and end a capture.
struct Graph final : at::GraphImplInterface {
  explicit Graph(const at::GraphImplArgs&) {}
  void capture_begin(at::MempoolId_t, at::GraphCaptureMode) override { set_capturing(true); }
  void capture_end() override { set_capturing(false); }
  void replay() override { TORCH_CHECK_NOT_IMPLEMENTED(false, "the simulated device cannot replay a graph"); }
  at::MempoolId_t pool() const override { return {}; }
  void instantiate() override {}
  void reset() override {}
  void enable_debug_mode() override {}
  void debug_dump(const std::string&) override {}
};

}  // namespace sim
