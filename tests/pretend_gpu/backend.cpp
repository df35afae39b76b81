// The two parts of a CUDA backend that torch asks for in C++, where Python cannot stand in for them.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {

// Indexing and autograd switch to a tensor's device and stream. Torch's own test double only remembers the switch.
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::FakeGuardImpl<kCUDA>);

// The hooks of a CPU build raise when torch starts CUDA, and when autograd asks whether a GPU is in use.
class CUDAHooks final : public CUDAHooksInterface {
 public:
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
