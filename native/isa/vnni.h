// The dot product of processors that add four byte products into 32 bits at once. The file that includes this
// supplies `add_four_products(sum, unsigned codes, signed activations)`.
#pragma once

namespace stoker {
namespace {
namespace isa {

INLINE int32_t start_of(uint32_t low, uint32_t high) { return -8 * (low + high); }

// Wide codes are signed, so they are given a bias of 128.
template <int Bias, bool Wide>
struct Dot {
  IntRegister sum;

  INLINE void start(const QuantizedStrip& strip, int part) {
    constexpr int kBias = Wide ? 128 : Bias;
    sum = IntRegister{} + strip.starts[part];
    sum = kBias == 1 ? sum >> 3 : kBias == 4 ? sum >> 1 : sum * (kBias / 8);
  }
  INLINE void add(IntRegister codes, const int8_t* four) {
    sum = add_four_products(sum, Wide ? codes ^ int32_t(0x80808080) : codes, IntRegister{} + read<int32_t>(four));
  }
  INLINE IntRegister total() const { return sum; }
};

}  // namespace isa
}  // namespace
}  // namespace stoker
