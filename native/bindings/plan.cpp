#include "plan.h"

#include <deque>

#include "bindings/bindings.h"
#include "ops/ops.h"

namespace stoker {
namespace {

// A plan that keeps alive the memory which its operations point into.
class OwningPlan : public Plan {
 public:
  using Plan::Plan;
  OwningPlan(const OwningPlan&) = delete;

  Buffer buffer(Array<float, 2> memory, bool wanted) {
    require(memory.shape(1) > 0 && memory.shape(0) <= INT32_MAX && memory.shape(1) <= INT32_MAX,
            "a buffer's shape is out of range");
    const Buffer buffer = {keep(memory), int(memory.shape(0)), int(memory.shape(1)), wanted};
    declare(buffer);
    return buffer;
  }

  Weights weights(const Matrix& matrix, Array<uint8_t, 1> memory) {
    require(memory.size() >= matrix.bytes(), "the memory is too small for the matrix");
    return {&matrices_.emplace_back(matrix), keep(memory)};
  }

  ops::Slots slots(Array<uint8_t, 2> memory, size_t offset) {
    return {keep(memory), memory.shape(0), memory.shape(1), offset};
  }

  ops::ExpertStore expert_store(const std::vector<std::pair<Matrix, size_t>>& parts, Array<uint8_t, 2> blobs,
                                Array<int32_t, 1> table) {
    require(parts.size() == 3, "an expert is a gate, an up and a down matrix");
    const auto part = [&](int i) { return ops::ExpertPart{&matrices_.emplace_back(parts[i].first), parts[i].second}; };
    return {part(0), part(1), part(2), slots(blobs, 0), {keep(table), table.size()}};
  }

 private:
  template <class Memory>
  typename Memory::Scalar* keep(const Memory& memory) {
    kept_.emplace_back(memory);
    return memory.data();
  }

  std::vector<nb::ndarray<>> kept_;
  std::deque<Matrix> matrices_;
};

template <class Row>
std::span<const Row> rows_of(const Array<const int32_t, 2>& array) {
  require(array.shape(1) * sizeof(int32_t) == sizeof(Row), "an array of the batch has the wrong width");
  return {reinterpret_cast<const Row*>(array.data()), array.shape(0)};
}

void run(OwningPlan& plan, Array<const int32_t, 1> tokens, Array<const int32_t, 2> chunks,
         Array<const int32_t, 1> wanted, Array<const int32_t, 3> tables, Array<const int32_t, 2> snapshots,
         std::optional<Array<const int32_t, 2>> rope_positions, int first, int last) {
  require(tables.shape(1) == chunks.shape(0), "each chunk needs its page tables");
  require(!rope_positions || (rope_positions->shape(0) == 3 && rope_positions->shape(1) == tokens.size()),
          "each token needs three positions");
  const Batch batch = {{tokens.data(), tokens.size()},
                       rows_of<Chunk>(chunks),
                       {wanted.data(), wanted.size()},
                       rows_of<Snapshot>(snapshots),
                       tables.data(),
                       int(tables.shape(0)),
                       int(tables.shape(2)),
                       rope_positions ? rope_positions->data() : nullptr};
  nb::gil_scoped_release released;
  plan.run(batch, first, last);
}

// Makes a builder a method that appends what it builds.
template <class... Arguments>
void bind_op(nb::class_<OwningPlan>& plan, const char* name, Op (*build)(Arguments...)) {
  plan.def(name,
           [name, build](OwningPlan& self, Arguments... arguments) { self.add(name, build(std::move(arguments)...)); });
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_swiglu", Activation::kClampedSwiglu)
      .value("gelu", Activation::kGelu)
      .value("relu", Activation::kRelu)
      .value("identity", Activation::kIdentity)
      .value("tanh", Activation::kTanh)
      .value("signed_sqrt", Activation::kSignedSqrt)
      .value("capped_swiglu", Activation::kCappedSwiglu);
  nb::enum_<ops::Routing>(module, "Routing")
      .value("softmax_of_chosen", ops::Routing::kSoftmaxOfChosen)
      .value("softmax_of_all", ops::Routing::kSoftmaxOfAll)
      .value("sigmoid", ops::Routing::kSigmoid);
  nb::class_<Buffer>(module, "Buffer");
  nb::class_<Weights>(module, "Weights");
  nb::class_<ops::Slots>(module, "Slots");
  nb::class_<ops::ExpertStore>(module, "ExpertStore");
  nb::class_<Gating>(module, "Gating").def(nb::init<Activation, float, float>());
  nb::class_<ops::LowRank>(module, "LowRank").def(nb::init<Weights, Weights>());
  nb::class_<ops::DeltaInputs>(module, "DeltaInputs").def(nb::init<Buffer, Buffer, Buffer, Buffer>());
  nb::class_<ops::Decay>(module, "Decay").def(nb::init<int, ops::Vector, ops::Vector>());
  nb::class_<ops::Router>(module, "Router")
      .def(nb::init<ops::Routing, ops::Vector, ops::Vector, int, int, std::optional<float>>());
  nb::class_<ops::RelativeBias>(module, "RelativeBias").def(nb::init<Buffer, Buffer, ops::Vector>());
  nb::class_<ops::Blocks>(module, "Blocks").def(nb::init<Buffer, int>());
  nb::class_<ops::AttentionShape>(module, "AttentionShape")
      .def(nb::init<int, float, int, int, bool, CacheType, bool, bool>());

  nb::class_<OwningPlan> plan(module, "Plan");
  plan.def(nb::init<std::shared_ptr<ThreadPool>, std::string>())
      .def("buffer", &OwningPlan::buffer, "memory"_a.noconvert(), "wanted"_a)
      .def("weights", &OwningPlan::weights, "matrix"_a, "memory"_a.noconvert())
      .def("slots", &OwningPlan::slots, "memory"_a.noconvert(), "offset"_a)
      .def("expert_store", &OwningPlan::expert_store, "parts"_a, "blobs"_a.noconvert(), "slots"_a.noconvert())
      .def("run", run, "tokens"_a, "chunks"_a, "wanted"_a, "tables"_a, "snapshots"_a, "rope_positions"_a.none(),
           "first"_a = 0, "last"_a = -1)
      .def_prop_ro("size", [](const OwningPlan& self) { return self.size(); })
      .def("set_streams", &Plan::set_streams)
      .def("take_profile", [](OwningPlan& self) { return self.take_profile(); }, WithoutGil());
  bind_op(plan, "embed", ops::embed);
  bind_op(plan, "token_ids", ops::token_ids);
  bind_op(plan, "linear", ops::linear);
  bind_op(plan, "gated_linear", ops::gated_linear);
  bind_op(plan, "head_linear", ops::head_linear);
  bind_op(plan, "low_rank", ops::low_rank);
  bind_op(plan, "rms_norm", ops::rms_norm);
  bind_op(plan, "layer_norm", ops::layer_norm);
  bind_op(plan, "clip_length", ops::clip_length);
  bind_op(plan, "clamp", ops::clamp);
  bind_op(plan, "scale", ops::scale);
  bind_op(plan, "activate", ops::activate);
  bind_op(plan, "add", ops::add);
  bind_op(plan, "gate", ops::gate);
  bind_op(plan, "dot", ops::dot);
  bind_op(plan, "sum_parts", ops::sum_parts);
  bind_op(plan, "softmax_mix", ops::softmax_mix);
  bind_op(plan, "arrange", ops::arrange);
  bind_op(plan, "select_wanted", ops::select_wanted);
  bind_op(plan, "gather_columns", ops::gather_columns);
  bind_op(plan, "rope_angles", ops::rope_angles);
  bind_op(plan, "rope", ops::rope);
  bind_op(plan, "add_positions", ops::add_positions);
  bind_op(plan, "scale_by_position", ops::scale_by_position);
  bind_op(plan, "attention", ops::attention);
  bind_op(plan, "encoder_attention", ops::encoder_attention);
  bind_op(plan, "choose_blocks", ops::choose_blocks);
  bind_op(plan, "route", ops::route);
  bind_op(plan, "experts", ops::experts);
  bind_op(plan, "tally", ops::tally);
  bind_op(plan, "causal_conv", ops::causal_conv);
  bind_op(plan, "delta_rule", ops::delta_rule);
  bind_op(plan, "selective_scan", ops::selective_scan);
}

}  // namespace stoker
