// Kernels borrow the CPU's. A few are queued, as on a real device; the rest run at once and drain the current stream.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>

#include "operators.h"

namespace sim {

// Queue `kernel` on the device's current stream. It must refer to memory through Operands, which own nothing.
inline void launch(c10::Device device, std::function<void()> kernel) {
  Lock lock;
  state.kernels++;
  queue_of(current_stream(device.index())).push([kernel = std::move(kernel)] {
    c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
    try {
      kernel();
    } catch (const c10::Error&) {
      state.faults++;
    }
  });
}

inline void run_at_once(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  bool is_nested = std::exchange(is_inside_kernel, true);
  state.kernels += !is_nested;
  try {
    at::native::cpu_fallback(op, stack);
  } catch (...) {
    state.faults += !is_nested;
    is_inside_kernel = is_nested;
    throw;
  }
  is_inside_kernel = is_nested;
}

// What a queued kernel keeps of an argument: the address of a device tensor, and the value of one on the host.
inline c10::IValue as_launched(const c10::IValue& argument) {
  if (!argument.isTensor() || !argument.toTensor().defined()) return argument;
  const at::Tensor& tensor = argument.toTensor();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return argument;
  c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
  at::Tensor view = Operand(tensor).view();
  return tensor.is_cpu() ? view.clone() : view;
}

// For an operator that fills one tensor, which already has its size, and returns it.
inline void run_in_stream(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  auto arguments = torch::jit::last(*stack, parameters.size());
  at::Tensor result = (parameters.back().is_out() ? arguments.back() : arguments.front()).toTensor();
  if (result.is_cpu() || result.numel() == 0) return run_at_once(op, stack);

  torch::jit::Stack launched;
  {
    Lock lock;
    std::transform(arguments.begin(), arguments.end(), std::back_inserter(launched), as_launched);
  }
  launch(result.device(), [op, launched]() mutable {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &launched);
  });
  torch::jit::drop(*stack, parameters.size());
  torch::jit::push(*stack, std::move(result));
}

}  // namespace sim
