// The quantisers again, eight blocks at a time.
#include "weights/quantize/table.h"

namespace stoker {

extern const Quantizer* const kAvx2Quantizers = kQuantizers;

}  // namespace stoker
