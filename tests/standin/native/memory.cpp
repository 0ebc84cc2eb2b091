// Device memory, pinned memory and copies.
#include <sys/mman.h>

#include <cstring>
#include <memory>

#include "runtime.h"

using namespace standin;

namespace {

struct Block {
  size_t size;
  cudaMemoryType type;
  int device;
};

std::map<const char*, Block>& blocks() {
  static auto& by_start = *new std::map<const char*, Block>;
  return by_start;
}

// Null for pageable memory.
const Block* block_at(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  auto next = blocks().upper_bound(address);
  if (next == blocks().begin()) return nullptr;
  auto& [start, block] = *std::prev(next);
  return address < start + block.size ? &block : nullptr;
}

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  Call call;
  size = std::max<size_t>(size, 1);
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  blocks()[static_cast<char*>(*pointer)] = {size, type, current_device};
  return cudaSuccess;
}

// Like CUDA, it first waits for the device. Returns the block's size.
size_t forget(void* pointer) {
  Call call;
  finish_all_streams();
  auto block = blocks().extract(static_cast<char*>(pointer));
  return block ? block.mapped().size : 0;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeHost); }

cudaError_t cudaFree(void* pointer) {
  if (size_t size = forget(pointer)) munmap(pointer, size);
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaHostRegister(void* pointer, size_t size) {
  Call call;
  blocks()[static_cast<char*>(pointer)] = {size, cudaMemoryTypeHost, current_device};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  forget(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  std::lock_guard lock(runtime().mutex);
  const Block* block = block_at(pointer);
  *attributes = {};
  attributes->type = block ? block->type : cudaMemoryTypeUnregistered;
  attributes->device = block ? block->device : cudaInvalidDeviceId;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = size_t{16} << 30;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t handle) {
  Call call;
  State& counts = state();
  ++(kind == cudaMemcpyHostToDevice ? counts.uploads : kind == cudaMemcpyDeviceToHost ? counts.downloads : counts.device_copies);
  Stream& stream = stream_of(handle);
  if (block_at(from) == nullptr) {  // the driver copies a pageable source aside at once
    auto staged = std::make_shared<std::string>(static_cast<const char*>(from), size);
    stream.push([=] { std::memcpy(to, staged->data(), size); });
    return cudaSuccess;
  }
  stream.push([=] { std::memmove(to, from, size); });
  if (block_at(to) == nullptr && counts.blocks_pageable_downloads) stream.finish();
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size, cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, handle);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  Call call;
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  stream_of(nullptr).finish();
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t handle) {
  Call call;
  stream_of(handle).push([=] { std::memset(to, value, size); });
  return cudaSuccess;
}
}
