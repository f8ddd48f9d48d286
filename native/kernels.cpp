#include "kernels.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace stoker {

// A build may leave out any of these, whose address is then null: see CMakeLists.txt.
[[gnu::weak]] extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels, kNeonKernels,
    kNeonI8mmKernels;

namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
      found.push_back(&kAvx512VnniKernels);
    // Older compilers have no name for this feature.
    if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) found.push_back(&kAvxVnniKernels);
    found.push_back(&kAvx2Kernels);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) found.push_back(&kNeonI8mmKernels);
    found.push_back(&kNeonKernels);
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  int i8mm = 0;
  size_t size = sizeof i8mm;
  sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
  if (i8mm) found.push_back(&kNeonI8mmKernels);
  found.push_back(&kNeonKernels);
#endif
  found.push_back(&kPortableKernels);
  return found;
}

}  // namespace

const std::vector<const Kernels*>& supported_kernels() {
  // Asking a virtual processor takes many microseconds.
  static const std::vector<const Kernels*> built = [] {
    std::vector<const Kernels*> found = detect();
    std::erase(found, nullptr);
    return found;
  }();
  if (built.empty())
    throw std::runtime_error("stoker was compiled for another processor; install it again on this machine");
  return built;
}

bool has_fastest_kernels() { return detect().front(); }

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : supported_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run the kernels named " + name);
}

}  // namespace stoker
