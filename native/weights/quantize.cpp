#include "weights/quantize.h"

#include <stdexcept>

#include "weights/quantize/table.h"

namespace stoker {

extern const Quantizer* const kAvx2Quantizers;

const Quantizer& find_quantizer(const std::string& format) {
  const Quantizer* table = kQuantizers;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) table = kAvx2Quantizers;
#endif
  for (size_t i = 0; i < std::size(kQuantizers); i++)
    if (format == table[i].format) return table[i];
  throw std::invalid_argument("nothing quantises to " + format);
}

}  // namespace stoker
