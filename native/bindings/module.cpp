#include "bindings/bindings.h"
#include "kernels.h"
#include "thread_pool.h"

NB_MODULE(_native, module) {
  using namespace stoker;
  // A model that is still open at exit holds native objects, which is no leak.
  nb::set_leak_warnings(false);
  module.attr("PAGE_TOKENS") = kPageTokens;
  module.attr("PANEL_ROWS") = kPanelRows;
  nb::enum_<CacheType>(module, "CacheType")
      .value("f16", CacheType::kF16)
      .value("f32", CacheType::kF32)
      .value("q8", CacheType::kQ8);
  module.def("head_page_bytes", head_page_bytes);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("has_fastest_kernels", has_fastest_kernels);
  nb::class_<ThreadPool>(module, "ThreadPool")
      .def(nb::init<int, int>(), "threads"_a, "nodes"_a = 1)
      .def_prop_ro("threads", &ThreadPool::threads)
      .def("pin", &ThreadPool::pin);
  bind_weights(module);
  bind_plan(module);
  bind_sampler(module);
  bind_limits(module);
}
