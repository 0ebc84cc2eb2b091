// Registers the simulated accelerator with torch, and gives device.py its controls through ctypes.
#include <ATen/NativeFunctions.h>
#include <torch/library.h>

#include "asserts.h"

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", sim::empty);
  m.impl("empty_strided", sim::empty_strided);
  m.impl("_copy_from", sim::copy_unless_lost);
  m.impl("_copy_from_and_resize", sim::copy_from_and_resize);
  m.impl("resize_", sim::resize);
  m.impl("record_stream", sim::record_stream);
  m.impl("set_.source_Storage_storage_offset", sim::set_storage);
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  // The functional and in-place forms end in these.
  for (const char* name : {"add.out", "sub.out", "mul.out", "neg.out", "fill_.Scalar", "zero_"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&sim::run_in_stream>());
  }
}

// Enough of COO tensors to copy them.
TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  m.impl("_sparse_coo_tensor_with_dims", at::native::new_with_dims_sparse);
  m.impl("_sparse_coo_tensor_with_dims_and_tensors", at::native::new_with_dims_and_tensor_sparse_symint);
  m.impl("empty.memory_format", at::native::empty_sparse);
  m.impl("copy_", at::native::copy_sparse_wrapper_);
  m.impl("copy_sparse_to_sparse_", at::native::copy_sparse_);
  m.impl("sparse_resize_and_clear_", at::native::sparse_resize_and_clear_);
  m.impl("_indices", at::native::_indices_sparse);
  m.impl("_values", at::native::_values_sparse);
  m.impl("_nnz", at::native::_nnz_sparse);
  m.impl("sparse_dim", at::native::sparse_dim_sparse);
  m.impl("dense_dim", at::native::dense_dim_sparse);
  m.impl("is_coalesced", at::native::is_coalesced_sparse);
  m.impl("_coalesced_", at::native::_coalesced_sparse_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&sim::run_with_asserts>()); }

extern "C" {

// Call this once the backend has its name, under which torch looks for the graph class.
sim::State* sim_start() {
  static c10::impl::DeviceGuardImplRegistrar runtime(sim::kType, new sim::Runtime);
  c10::SetAllocator(sim::kType, &sim::device_allocator());
  at::setHostAllocator(sim::kType, &sim::pinned_allocator());
  at::RegisterPrivateUse1HooksInterface(new sim::Hooks);
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(sim::kType),
                                    [](at::GraphImplArgs args) { return std::make_unique<sim::Graph>(args); });
  return &sim::state;
}

void sim_run() {
  sim::Lock lock;
  for (auto& [_, queue] : sim::queues()) sim::Mark(queue).reach();
}

void sim_step(int device, int stream, int count) {
  sim::Lock lock;
  sim::Queue& queue = sim::queues()[{device, stream}];
  queue.run_until(queue.done + count);
}

int sim_pending() {
  sim::Lock lock;
  int count = 0;
  for (auto& [_, queue] : sim::queues()) count += queue.work.size();
  return count;
}

void sim_order(int device, int waiter, int other) {
  sim::Lock lock;
  sim::order_after(sim::make_stream(device, waiter), sim::Mark(sim::make_stream(device, other)));
}

void sim_set_capturing(bool capturing) { sim::set_capturing(capturing); }

void sim_register(const char* start, size_t size) {
  sim::Lock lock;
  sim::host_memory().registered[start] = size;
}

void sim_unregister(const char* start) {
  sim::Lock lock;
  sim::host_memory().registered.erase(start);
}

}  // extern "C"
