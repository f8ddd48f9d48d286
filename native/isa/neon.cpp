// NEON with the dot product extension: Apple silicon, Graviton 2, the Raspberry Pi 5, and what came after.
#include "isa/neon.h"

#include "kernels/table.h"

namespace stoker {
extern constexpr Kernels kNeonKernels = make_table("neon");
}
