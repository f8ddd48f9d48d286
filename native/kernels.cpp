#include "kernels.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace stoker {

// A build may leave out any of these, whose address is then null: see CMakeLists.txt.
[[gnu::weak]] extern const Kernels kPortableKernels, kAvx2Kernels, kAvxVnniKernels, kAvx512VnniKernels, kNeonKernels;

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
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&kNeonKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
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
