// Allocation, views and copies.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include "runtime.h"

namespace sim {

// What a DMA engine knows of a tensor: an address and a layout. It owns nothing, but can tell when it dangles.
class Operand {
  void* data_;
  std::vector<int64_t> sizes_, strides_;
  at::ScalarType dtype_;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  const void* block_;
  bool cached_;  // an allocator of ours keeps the memory mapped, and at worst hands it out again
  bool registered_;

 public:
  explicit Operand(const at::Tensor& tensor)
      : data_(const_cast<void*>(tensor.const_data_ptr())),
        sizes_(tensor.sizes().vec()),
        strides_(tensor.strides().vec()),
        dtype_(tensor.scalar_type()),
        storage_(tensor.storage().getWeakStorageImpl()),
        block_(tensor.storage().data()),
        cached_(!tensor.is_cpu() || host_memory().allocated.covers(data_)),
        registered_(host_memory().registered.covers(data_)) {}

  bool dangles() const {
    if (cached_) return false;
    // Not lock(): a new owner of a storage takes the GIL.
    bool moved = storage_.expired() || storage_._unsafe_get_target()->_mutable_data_ptr_no_checks().get() != block_;
    return moved || (registered_ && !host_memory().registered.covers(data_));
  }

  at::Tensor view() const { return at::from_blob(data_, sizes_, strides_, at::TensorOptions().dtype(dtype_)); }
};

inline void transfer(const Operand& from, const Operand& to) {
  if (from.dangles() || to.dangles()) {
    state.dangling++;
    return;
  }
  c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
  to.view().copy_(from.view());
}

inline void queue_transfer(const at::Tensor& source, const at::Tensor& destination, c10::Stream stream) {
  queue_of(stream).push([from = Operand(source), to = Operand(destination)] { transfer(from, to); });
}

inline void hold_back_pinned_block(const at::Tensor& host, c10::Stream stream) {
  void* data = const_cast<void*>(host.const_data_ptr());
  pinned_allocator().record_event(data, host.storage().data_ptr().get_context(), stream);
}

// Whether the backend would send a temporary, which it makes from the source before the call returns.
inline bool sends_temporary(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  bool casts = source.dtype() != destination.dtype();
  bool is_memcpy = !casts && source.is_non_overlapping_and_dense() && source.sizes() == destination.sizes() &&
                   source.strides() == destination.strides();
  bool is_one_run = source.is_contiguous() && source.numel() == destination.numel();
  return (casts && (non_blocking ? state.casts_non_blocking_on_host : state.casts_blocking_on_host)) ||
         (state.gathers_on_host && !is_memcpy && !is_one_run) ||
         (state.stages_pageable_uploads && non_blocking && !host_memory().is_pinned(source.const_data_ptr()));
}

inline void upload(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  c10::Stream stream = current_stream(destination.device().index());
  if (sends_temporary(source, destination, non_blocking)) {
    c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
    at::Tensor temporary = Operand(source).view().clone();
    queue_of(stream).push([temporary, to = Operand(destination)] { transfer(Operand(temporary), to); });
  } else {
    queue_transfer(source, destination, stream);
    if (non_blocking) hold_back_pinned_block(source, stream);
  }
  if (!non_blocking) Mark(stream).reach();
}

inline void download(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  c10::Stream stream = current_stream(source.device().index());
  state.readbacks += !is_inside_kernel;
  queue_transfer(source, destination, stream);
  if (!non_blocking || (state.blocks_pageable_downloads && !host_memory().is_pinned(destination.const_data_ptr()))) {
    Mark(stream).reach();
  } else {
    hold_back_pinned_block(destination, stream);
  }
}

// A copy between two devices is ordered with the current streams of both.
inline void copy_on_devices(const at::Tensor& source, const at::Tensor& destination) {
  c10::Stream stream = current_stream(source.device().index()), peer = current_stream(destination.device().index());
  if (stream != peer) order_after(stream, Mark(peer));
  queue_transfer(source, destination, stream);
  if (stream != peer) order_after(peer, Mark(stream));
}

inline at::Tensor copy_from(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  if (destination.numel() == 0) return destination;
  Lock lock;
  if (source.is_cpu()) {
    upload(source, destination, non_blocking);
  } else if (destination.is_cpu()) {
    download(source, destination, non_blocking);
  } else {
    copy_on_devices(source, destination);
  }
  return destination;
}

inline at::Tensor copy_from_and_resize(const at::Tensor& source, const at::Tensor& destination) {
  return copy_from(source, destination.resize_(source.sizes()), false);
}

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

inline at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, &device_allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kKeys, c10::dtype_or_default(dtype));
}

inline const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  return tensor;
}

inline at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef sizes,
                               c10::IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (strides.empty()) {
    impl->set_sizes_contiguous(sizes);
  } else {
    impl->set_sizes_and_strides(sizes, strides);
  }
  return tensor;
}

inline void record_stream(at::Tensor& tensor, c10::Stream stream) {
  device_allocator().recordStream(tensor.storage().data_ptr(), stream);
}

}  // namespace sim
