// Puts the fault of pytorch/pytorch#101064 back into a released torch, by replacing one kernel of resize_.
#include <ATen/core/Tensor.h>
#include <ATen/ops/resize_ops.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

namespace {

// This layer bumps the version if the sizes have changed, so it compares them before and after.
const at::Tensor& resize_(c10::DispatchKeySet keys, const at::Tensor& self, c10::SymIntArrayRef size,
                          std::optional<at::MemoryFormat> format) {
  // The fault: a view where a copy is needed. A functional wrapper hands out the sizes of the tensor inside it, and
  // torch's own kernel beneath this one replaces that tensor.
  c10::SymIntArrayRef before = self.sym_sizes();
  {
    c10::impl::ExcludeDispatchKeyGuard beneath(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    at::_ops::resize_::redispatch(keys & c10::after_ADInplaceOrView_keyset, self, size, format);
  }
  if (before != size) {
    self.unsafeGetTensorImpl()->bump_version();
  }
  return self;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, ADInplaceOrView, library) {
  library.impl("resize_", &resize_);
}
