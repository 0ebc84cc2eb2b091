// Device memory and pinned host memory, with the reuse rules of CUDA's allocators.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "streams.h"

namespace sim {

constexpr int kPoison = 0xCD;

inline char* fresh_memory(size_t size) { return static_cast<char*>(std::memset(std::malloc(size), kPoison, size)); }

// Address ranges, as their sizes by their starts.
struct Ranges : std::map<const char*, size_t> {
  bool covers(const void* pointer) const {
    auto address = static_cast<const char*>(pointer);
    auto next = upper_bound(address);
    return next != begin() && address < std::prev(next)->first + std::prev(next)->second;
  }
};

struct HostMemory {
  Ranges allocated;   // by the pinned allocator
  Ranges registered;  // by the program, as with cudaHostRegister

  bool is_pinned(const void* pointer) const { return allocated.covers(pointer) || registered.covers(pointer); }
};
inline HostMemory& host_memory() { return immortal<HostMemory>(); }

// A freed block is reused at once by the stream that allocated it, unless record_stream has named others.
class DeviceAllocator final : public c10::DeviceAllocator {
  struct Block {
    char* memory;
    size_t size;
    Queue* home;
    std::set<Queue*> other_users;
    std::vector<Mark> last_uses;

    bool is_idle() const { return std::all_of(last_uses.begin(), last_uses.end(), std::mem_fn(&Mark::reached)); }
  };
  std::map<std::pair<Queue*, size_t>, std::deque<Block*>> cache_;

  static void release(void* context) {
    Lock lock;
    auto* block = static_cast<Block*>(context);
    block->last_uses.clear();
    for (Queue* user : std::exchange(block->other_users, {})) block->last_uses.emplace_back(*user);
    state.device_bytes -= block->size;
    immortal<DeviceAllocator>().cache_[{block->home, block->size}].push_back(block);
  }

  Block* find_or_make(Queue* home, size_t size) {
    auto& cached = cache_[{home, size}];
    auto idle = std::find_if(cached.begin(), cached.end(), std::mem_fn(&Block::is_idle));
    if (idle == cached.end()) {
      state.reserved_bytes += size;
      return new Block{fresh_memory(size), size, home};
    }
    Block* block = *idle;
    cached.erase(idle);
    return block;
  }

 public:
  c10::DataPtr allocate(size_t size) override {
    Lock lock;
    c10::Device device(kType, current_device);
    if (size == 0) return {nullptr, device};
    Block* block = find_or_make(&queue_of(current_stream()), size);
    state.device_bytes += size;
    return {block->memory, block, &release, device};
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    Lock lock;
    state.shares++;
    auto* block = pointer.cast_context<Block>(&release);
    if (block != nullptr && block->home != &queue_of(stream)) block->other_users.insert(&queue_of(stream));
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
};
inline DeviceAllocator& device_allocator() { return immortal<DeviceAllocator>(); }

// Pinned memory comes from torch's own caching allocator, the template that CUDA and XPU instantiate.
struct PinnedCache final : at::CachingHostAllocatorImpl<c10::Stream, Mark> {
  void allocate_host_memory(size_t size, void** pointer) override {
    Lock lock;
    *pointer = fresh_memory(size);
    host_memory().allocated[static_cast<char*>(*pointer)] = size;
  }

  void record_stream(std::optional<std::vector<Mark>>& events, c10::Stream stream) override {
    Lock lock;
    events->emplace_back(stream);
  }

  bool query_event(Mark& mark) override { return mark.reached(); }
  void free_block(at::HostBlock<c10::Stream>*) override {}
  c10::Stream get_current_stream() const override { return current_stream(); }
  bool stream_is_capturing(c10::Stream) const override { return false; }
};

inline void release_pinned(void* context);
using PinnedAllocator = at::CachingHostAllocatorInterface<PinnedCache, release_pinned>;
inline PinnedAllocator& pinned_allocator() { return immortal<PinnedAllocator>(); }
inline void release_pinned(void* context) { pinned_allocator().free(context); }

}  // namespace sim
