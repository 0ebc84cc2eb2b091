// Device-side asserts as CUDA has them: the call that trips one returns garbage, and all later work fails.
#pragma once

#include <ATen/ops/full_like.h>

#include "kernels.h"

namespace sim {

inline bool are_asserts_late = false;  // otherwise a kernel raises at once, as the CPU's does
inline bool is_lost = false;

inline void require_usable() { TORCH_CHECK(!is_lost, "sim error: device-side assert triggered"); }

// The same argument with values that no kernel objects to.
inline c10::IValue harmless(const c10::IValue& argument) {
  if (argument.isOptionalTensorList()) {
    c10::List<std::optional<at::Tensor>> items;
    for (const c10::IValue& item : argument.toListRef()) items.push_back(harmless(item).toOptional<at::Tensor>());
    return items;
  }
  if (!argument.isTensor() || !argument.toTensor().defined()) return argument;
  return at::full_like(argument.toTensor(), argument.toTensor().is_floating_point());
}

// An error is an assert if it depends on the values. Any other is one that a real backend raises on the host.
inline void run_with_asserts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  require_usable();
  if (!are_asserts_late || is_inside_kernel) return run_at_once(op, stack);
  torch::jit::Stack given = *stack;
  try {
    run_at_once(op, stack);
  } catch (const std::exception&) {
    const auto& parameters = op.schema().arguments();
    auto argument = given.end() - parameters.size();
    for (const c10::Argument& parameter : parameters) {
      if (!parameter.is_out()) *argument = harmless(*argument);
      ++argument;
    }
    *stack = std::move(given);
    run_at_once(op, stack);
    is_lost = true;
  }
}

inline at::Tensor copy_unless_lost(const at::Tensor& source, const at::Tensor& destination, bool non_blocking) {
  require_usable();
  return copy_from(source, destination, non_blocking);
}

}  // namespace sim

extern "C" void sim_delay_asserts() { sim::are_asserts_late = true; }
