#include "kernels.h"

#include <stdexcept>

namespace stoker {

extern const Kernels kPortableKernels, kAvx2Kernels;

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&kAvx2Kernels);
#endif
  found.push_back(&kPortableKernels);
  return found;
}

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : supported_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

}  // namespace stoker
