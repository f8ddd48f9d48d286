// Runs every kernel on fixed inputs and prints a digest of each one's results, so that instruction sets which only an
// emulator can run may be compared with the portable reference. KERNELS names one table; by default, all supported.
#include <cstdio>
#include <cstring>
#include <random>

#include "kernels.h"

using namespace stoker;

namespace {

std::mt19937 bits;
uint64_t digest;

void absorb(const void* data, size_t size) {
  for (size_t i = 0; i < size; i++) digest = (digest ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
}

void absorb(const std::vector<float>& values) { absorb(values.data(), 4 * values.size()); }

void report(const Kernels& kernels, const std::string& name) {
  std::printf("%s %s %016llx\n", kernels.name, name.c_str(), static_cast<unsigned long long>(digest));
  bits.seed(1), digest = 0;
}

std::vector<float> floats(size_t count, float range = 2) {
  std::vector<float> values(count);
  for (float& value : values) value = float(int(bits() % 65537) - 32768) / 32768 * range;
  return values;
}

// With `fill`, every code is that byte: the sums' extremes.
std::vector<uint8_t> panel(const Layout& layout, int columns, int fill) {
  std::vector<uint8_t> bytes(layout.panel_bytes(columns));
  for (uint8_t* block = bytes.data(); block < bytes.data() + bytes.size(); block += layout.block_bytes()) {
    for (int i = 0; i < layout.block_bytes(); i++) block[i] = fill >= 0 && i >= layout.header_bytes() ? fill : bits();
    // Whatever is read as a float must be finite.
    const auto tame = [&](int size, int every) {
      for (int i = every - 1; i < size; i += every) block[i] &= 0xbf;
    };
    if (layout.integer()) tame(2 * kPanelRows * layout.halves, 2);
    if (layout.scales == Scales::kE8M0)
      for (int i = 0; i < kPanelRows; i++) block[i] = 112 + block[i] % 32;
    if (layout.element == Element::kF8) tame(layout.header_bytes(), 4);
    if (layout.bits >= 16) tame(layout.block_bytes(), layout.bits / 8);
  }
  return bytes;
}

void products(const Kernels& kernels, int id) {
  constexpr int kColumns = 1280, kMostTokens = 29;
  std::vector<float> rows = floats(kMostTokens * kColumns);
  std::fill_n(rows.begin(), kColumns, -1.f), std::fill_n(rows.begin() + kColumns, kColumns, 1.f);
  std::vector<QuantizedStrip> strips(rows.size() / kStrip);
  kernels.quantize(rows.data(), int(rows.size()), strips.data());
  const void* inputs[kMostTokens];
  for (int t = 0; t < kMostTokens; t++)
    inputs[t] = kLayouts[id].integer() ? static_cast<void*>(&strips[t * kColumns / kStrip]) : &rows[t * kColumns];
  std::vector<uint8_t> grid(kLayouts[id].grid_bytes());
  for (uint8_t& codes : grid) codes = bits() & (kLayouts[id].entry == 4 ? 0x07 : 0xff);
  for (int fill : {-1, 0x00, 0x77, 0x7f, 0x80, 0xff}) {
    const std::vector<uint8_t> weights = panel(kLayouts[id], 2 * kColumns, fill);
    for (int tokens : {1, 2, 3, 4, 5, 6, 7, 8, 9, 17, 18, 19, 20, 21, 22, 23, kMostTokens}) {
      if (fill >= 0 && tokens != 2 && tokens != 17) continue;
      const int panels = tokens <= kStreamedTokens ? 2 : 1;
      std::vector<float> sums(panels * tokens * kPanelRows);
      kernels.multiply[id]({weights.data(), weights.size() / 2, panels, kColumns, grid.data()}, inputs, tokens,
                           sums.data());
      absorb(sums);
    }
    std::vector<float> row(kColumns);
    kernels.decode_row[id](weights.data(), grid.data(), kColumns, 11, row.data());
    absorb(row);
  }
}

void attention(const Kernels& kernels, int type, int head_size) {
  const size_t page_bytes = head_page_bytes(head_size, CacheType(type)), partial_floats = Partial::bytes(head_size) / 4;
  std::vector<uint8_t> pages(kSpanPages * page_bytes);
  Span span = {{}, head_size, 0.3f};
  for (int i = 0; i < kSpanPages; i++) span.pages[i] = &pages[i * page_bytes];
  for (int token = 0; token < kSpanTokens; token++) {
    const std::vector<float> both = floats(2 * head_size);
    kernels.store_kv[type](&both[0], &both[head_size], head_size, token % kPageTokens,
                           &pages[token / kPageTokens * page_bytes]);
  }
  absorb(pages.data(), pages.size());
  for (int count = 1; count <= 9; count++) {
    std::vector<float> rows = floats(count * head_size), partials(count * partial_floats);
    std::vector<SpanQuery> queries;
    for (int i = 0; i < count; i++)
      queries.push_back(
          {&rows[i * head_size], 7 * i, 256 - 19 * i, reinterpret_cast<Partial*>(&partials[i * partial_floats])});
    const std::vector<float> biases = floats(kSpanTokens);
    if (count % 2) queries.back().biases = biases.data();
    kernels.attend[type](span, queries.data(), count);
    kernels.fold(*queries.front().out, *queries.back().out, head_size);
    absorb(partials);
  }
}

void rowwise(const Kernels& kernels, int size) {
  const std::vector<float> a = floats(size, 100), b = floats(size);
  std::vector<float> out(size);
  kernels.rms_norm(a.data(), b.data(), size, 1e-6f, out.data()), absorb(out);
  kernels.layer_norm(a.data(), b.data(), a.data(), size, 1e-6f, out.data()), absorb(out);
  for (int activation = 0; activation <= int(Activation::kCappedSwiglu); activation++) {
    const Gating gating = {Activation(activation), 7, 5};
    for (const float* in : {a.data(), b.data()}) {
      kernels.gate(gating, in, b.data(), size, out.data()), absorb(out);
      if (gating.linear()) kernels.activate(gating, in, size, out.data()), absorb(out);
    }
  }
  const float largest = kernels.max(a.data(), size);
  absorb({largest, kernels.exp(a.data(), size, largest, 0.7f, out.data())}), absorb(out);
  const float *inputs[] = {a.data(), b.data()}, *taps[] = {b.data(), b.data()};
  kernels.convolve(inputs, taps, 2, nullptr, true, size, out.data()), absorb(out);
  kernels.convolve(inputs, taps, 2, b.data(), false, size, out.data()), absorb(out);
  kernels.weighted_sum(inputs, b.data(), 2, size, out.data()), absorb(out);
  absorb({kernels.dot(a.data(), b.data(), size)});
}

void recurrences(const Kernels& kernels, int tokens) {
  constexpr int kKeySize = 24;
  const std::vector<float> queries = floats(tokens * kKeySize), keys = floats(tokens * kKeySize, 0.3f),
                           values = floats(tokens * kDeltaColumns), gates = floats(2 * tokens, 1);
  std::vector<float> out(values.size()), state = floats(kKeySize * kDeltaColumns);
  const DeltaRun run = {queries.data(), keys.data(),   values.data(), gates.data(), out.data(),
                        kKeySize,       kDeltaColumns, kKeySize,      tokens};
  kernels.delta_rule(run, state.data()), absorb(out), absorb(state);
  kernels.selective_scan(run, 0.7f, state.data()), absorb(out), absorb(state);
}

void check(const Kernels& kernels) {
  bits.seed(1);
  for (int id = 0; id < kLayoutCount; id++) products(kernels, id), report(kernels, "layout" + std::to_string(id));
  for (int type = 0; type < kCacheTypes; type++)
    attention(kernels, type, 64), attention(kernels, type, 40), report(kernels, "attention" + std::to_string(type));
  rowwise(kernels, 5), rowwise(kernels, 64), rowwise(kernels, 203), report(kernels, "rowwise");
  recurrences(kernels, 1), recurrences(kernels, 7), report(kernels, "recurrences");
}

}  // namespace

#ifdef KERNELS
namespace stoker {
extern const Kernels KERNELS;
}
int main() { check(KERNELS); }
#else
int main() {
  for (const Kernels* kernels : supported_kernels()) check(*kernels);
}
#endif
