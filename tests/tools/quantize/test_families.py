"""Each family's file is the model that was converted, to us and to llama.cpp."""

import gguf
import numpy as np
import pytest

from stoker.checkpoint.gguf.architectures import ARCHITECTURES, architecture_for
from stoker.checkpoint.open import open_checkpoint
from stoker.errors import ModelError
from stoker.graph.ops.lookup import Lookup
from stoker.models import trace
from tests.models.gguf_files import MODEL_TYPES, VARIANTS, llama_cpp_cases, slow_if
from tests.tiny import random_tokens
from tests.tools.quantize.samples import (
    FAMILIES,
    TARGETS,
    TEXT,
    convert,
    llama_cpp_logits,
    our_logits,
    relative_error,
    save_wide,
)

TOKENS = random_tokens(100)
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64, "beta_fast": 8.0},
    "yarn_scaled": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 64,
        "attention_factor": 0.8,
    },
    "llama3": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
CASES = {name: (name, {}) for name in FAMILIES if name in MODEL_TYPES} | {
    name: ("llama", {"rope_parameters": rope | {"rope_theta": 5e4}}) for name, rope in ROPES.items()
}
CASES |= VARIANTS
# Their keys and tensors have a quick test beside the models.
LATER = {name for name in CASES if name.startswith(("gemma4", "lfm", "nemotron", "granite4", "glm", "latent"))}
LATER |= {"granitemoehybrid", "qwen3_next", "qwen4_exp_text", "minimax_m2", "deepseek_v3", "phi3", "muse_glimmer_text"}


def test_every_architecture_has_a_case():
    found = {architecture_for(kind, has_experts=each)[0] for kind, _ in CASES.values() for each in (False, True)}
    assert found == {name for name, each in ARCHITECTURES.items() if each.is_written}


@pytest.mark.parametrize("case", slow_if(CASES, LATER))
def test_round_trip_from_safetensors_and_from_gguf(tmp_path, case):
    model_type, changes = CASES[case]
    save_wide(tmp_path, model_type, **changes)
    first = convert(tmp_path, "q8_0", tmp_path / "first.gguf")
    # Sums in another order can flip an int8 activation, which the hybrids amplify.
    assert relative_error(our_logits(first, TOKENS), our_logits(tmp_path, TOKENS, quant="q8_0")) < 0.05
    second = convert(first, "q8_0", tmp_path / "second.gguf")
    assert np.array_equal(our_logits(second, TOKENS), our_logits(first, TOKENS))


@pytest.mark.slow
@pytest.mark.parametrize("case", llama_cpp_cases(CASES))
def test_llama_cpp_runs_each_target(tmp_path, case):
    """It rounds activations in its own way. A scale that it ignored would give an error over 1."""
    model_type, changes = CASES[case]
    save_wide(tmp_path, model_type, **changes)
    scaled = ["nvfp4"] * case.startswith(("gemma4_moe", "nemotron"))
    for to in ["q4_k", *scaled] if case in LATER else TARGETS if case in FAMILIES else ["q8_0"]:
        path = convert(tmp_path, to, tmp_path / "out.gguf")
        tokens, theirs = llama_cpp_logits(path, TEXT[:100])
        assert tokens == open_checkpoint(str(tmp_path)).load_tokenizer().encode(TEXT[:100], add_special_tokens=True)
        assert relative_error(our_logits(path, tokens)[-1], theirs) < (
            0.12 if case.startswith(("qwen3_5", "qwen3_next")) else 0.05
        ), to


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("gemma3_text", {"query_pre_attn_scalar": 24}, "the scale of the model's attention"),
        ("llama4_text", {"attention_chunk_size": 48}, "the reach of the model's attention"),
        ("qwen3_moe", {"norm_topk_prob": False}, "the routing of the model's route"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "layers.0.mlp.gate.weight is missing"),
        ("llama", {"hidden_act": "gelu_pytorch_tanh"}, "the gating of the model's gated linear"),
        ("nemotron_h", {"hybrid_override_pattern": "ME*-ME"}, "hybrid_override_pattern with both experts and MLPs"),
        ("inkling2_text", {}, "no GGUF architecture for inkling2_text"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("qwen4_text", {}, "no GGUF architecture for qwen4_text"),
                ("qwen4_exp_text", {"output_gate_type": "silu"}, "the gating of the model's gate"),
                ("qwen4_exp_text", {"ple_layer_ids": [1, 3]}, "ple_layer_ids has several layers"),
                ("lfm2_moe", {"routed_scaling_factor": 2.0}, "the scales of the model's route"),
                ("granitemoehybrid", {"mamba_expand": 1}, "sets mamba_expand"),
            )
        ),
    ],
)
def test_what_gguf_cannot_say_is_refused(tmp_path, model_type, changes, message):
    save_wide(tmp_path, model_type, **changes)
    with pytest.raises(ModelError, match=f"cannot convert .*{message}"):
        convert(tmp_path, "q8_0", tmp_path / "out.gguf")
    assert not (tmp_path / "out.gguf").exists()


def test_a_window_that_gguf_lacks_cuts_the_context(tmp_path, caplog):
    save_wide(tmp_path, "ministral")
    path = convert(tmp_path, "q8_0", tmp_path / "out.gguf")
    assert open_checkpoint(str(path)).config["max_position_embeddings"] == 40
    assert "context is cut to the window, 40 tokens" in caplog.text


def test_nvfp4_has_scales_only_where_llama_cpp_applies_them(tmp_path, caplog):
    save_wide(tmp_path, "granitemoe")
    tensors = gguf.GGUFReader(convert(tmp_path, "nvfp4", tmp_path / "out.gguf")).tensors
    scaled = {tensor.name.split(".")[2] for tensor in tensors if tensor.name.endswith(".scale")}
    assert scaled == {"attn_q", "attn_k", "attn_v", "attn_output"}
    assert "ignores the scales of 6 NVFP4 tensors" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "stored_as"), [("gemma4_text", "Q8_0"), ("qwen4_exp_text", "Q4_0")])
def test_a_table_that_stays_on_disk_is_quantised(tmp_path, model_type, stored_as):
    """As the embeddings are. Gemma's are its head, and a row of either table is too narrow for a K-quant."""
    save_wide(tmp_path, model_type)
    source, written = (
        next(op.shards for op in trace(open_checkpoint(str(path))).body if isinstance(op, Lookup))
        for path in (tmp_path, convert(tmp_path, "q4_k", tmp_path / "out.gguf"))
    )
    assert [each.format.name for each in written] == [stored_as]
    assert relative_error(written[0].floats(), np.concatenate([each.floats() for each in source])) < 0.12


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["gemma4_text", "lfm2", "nemotron_latent", "granitemoehybrid", "qwen4_exp_text", "deepseek_v3", "phi3"]
)
def test_calibration_reaches_every_matrix(tmp_path, case):
    """But those that are looked up, and latent attention's small ones for each head."""
    save_wide(tmp_path, CASES[case][0], **CASES[case][1])
    (tmp_path / "text").write_text(TEXT)
    plain, calibrated = (
        gguf.GGUFReader(convert(tmp_path, "q4_0", tmp_path / f"{name}.gguf", calibration=text, chunks=1)).tensors
        for name, text in (("plain", None), ("calibrated", tmp_path / "text"))
    )
    matrices = [(a, b) for a, b in zip(plain, calibrated, strict=True) if a.tensor_type.name == "Q4_0"]
    unchanged = {a.name.split(".")[-2] for a, b in matrices if np.array_equal(a.data, b.data)}
    assert len(matrices) > 6
    assert unchanged <= {"token_embd", "per_layer_token_embd", "attn_k_b", "attn_v_b"}
