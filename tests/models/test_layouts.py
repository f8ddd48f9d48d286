"""The ways in which published checkpoints differ from what transformers saves today for a text model."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
import transformers

from stoker.checkpoint.open import open_checkpoint
from stoker.checkpoint.weight import Weight
from stoker.models import FAMILIES, trace
from stoker.models.module import Transposer
from tests.checkpoint.builders import floats, refusal
from tests.models.families import SMALL
from tests.tiny import SHAPE, assert_matches_transformers, randomize, save_tiny, save_tokenizer

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 14}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 96}
WRAPPED = {
    "gemma3": ("gemma3_text", TOWER),
    "llama4": (
        "llama4_text",
        TOWER | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32),
    ),
    "mistral3": ("mistral", TOWER | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER),
}


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in remove} | changes))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path, {"format": "pt"})


def save_small(folder, model_type, **changes):
    return save_tiny(folder, model_type, **SMALL[model_type] | changes)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPED)
def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, wrapper, original_names):
    model_type, tower = WRAPPED[wrapper]
    text = {"model_type": model_type} | SHAPE | SMALL[model_type]
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(tower))
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(tmp_path, save_original_format=original_names)
    save_tokenizer(tmp_path)
    assert_matches_transformers(tmp_path, model, length=60)


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "qwen3_5_moe_text"])
def test_experts_stacked_or_one_by_one(tmp_path, model_type):
    model, layouts = save_small(tmp_path, model_type), set()
    for original_names in (True, False):
        model.save_pretrained(tmp_path, save_original_format=original_names)
        layouts.add(any(".experts.0." in name for name in open_checkpoint(str(tmp_path)).weights))
        assert_matches_transformers(tmp_path, model, length=20)
    assert layouts == {True, False}


def test_llama_4_experts_one_by_one_as_quantisers_save_them(tmp_path):
    def unstack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            module, _, fused = name.rpartition(".")
            parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
            for index, matrix in enumerate(tensors.pop(name)):
                for part, rows in zip(parts, np.split(matrix.T, len(parts)), strict=True):
                    tensors[f"{module}.{index}.{part}.weight"] = np.ascontiguousarray(rows)
        return tensors

    model = save_small(tmp_path, "llama4_text")
    edit_tensors(tmp_path, unstack)
    assert_matches_transformers(tmp_path, model, length=20)


def test_a_transposed_stack_is_read_once_and_a_matrix_at_a_time():
    values, reads = floats(3, 8, 10), []
    plain = Weight.from_floats("stack", values)
    stored = Weight("stack", plain.format, plain.shape, lambda *rows: reads.append(rows) or plain.read(*rows))
    weight = Transposer()(stored)
    rows = np.concatenate([weight.float_rows(start, start + 6) for start in range(0, 30, 6)])
    np.testing.assert_array_equal(rows, values.swapaxes(1, 2).reshape(30, 8))
    assert reads == [(0, 8), (8, 16), (16, 24)]


LLAMA3_ROPE = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
OLDER_CONFIGS = {
    "qwen2": {"rope_theta": 1e6, "rope_scaling": None, "use_sliding_window": False, "sliding_window": 8},
    "qwen3": {"rope_theta": 1e6, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3_5_text": {"full_attention_interval": 2, "rope_theta": 1e5},
    "mixtral": {"sliding_window": 8},
    "gemma3_text": {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    | {"rope_theta": 5e4, "rope_local_base_freq": 300.0},
    "gpt_oss": {},
    "llama4_text": {"no_rope_layers": [], "moe_layers": None}
    | {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}},
}


@pytest.mark.parametrize("model_type", OLDER_CONFIGS)
def test_older_configs(tmp_path, model_type):
    older = OLDER_CONFIGS[model_type]
    save_small(tmp_path, model_type, **{k: v for k, v in older.items() if k == "full_attention_interval"})
    derived = ("rope_parameters", "layer_types", "_sliding_window_pattern", "partial_rotary_factor", "rms_norm_eps")
    edit_config(tmp_path, remove=(*derived, "tie_word_embeddings", "hidden_activation"), **older)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_matches_transformers(tmp_path, model, length=60)


@pytest.mark.parametrize("model_type", SMALL)
def test_defaults_are_those_of_transformers(model_type):
    config, ours = transformers.AutoConfig.for_model(model_type), FAMILIES[model_type].defaults
    theirs = config.to_dict() | (getattr(config, "rope_parameters", None) or {})
    if "num_experts" in theirs:
        theirs["num_local_experts"] = theirs["num_experts"]
    if not theirs.get("use_sliding_window", True):
        del theirs["sliding_window"]
    ours = {**ours, **ours.get("rope_parameters", {})}
    shared = (ours.keys() & theirs.keys()) - {"rope_parameters"}
    assert len(shared) >= 8
    assert {name: ours[name] for name in shared} == {name: theirs[name] for name in shared}


def test_known_extras_are_skipped(tmp_path):
    model = save_small(tmp_path, "qwen3_5_text")
    attention = "model.layers.3.self_attn"
    extras = ["mtp.fc.weight", "model.visual.merger.norm.weight", f"{attention}.k_proj.k_scale", f"{attention}.v_scale"]
    edit_tensors(tmp_path, lambda tensors: tensors | {name: floats(1) for name in extras})
    assert_matches_transformers(tmp_path, model, length=20)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        (
            "qwen2",
            {"model_type": "mamba"},
            "model_type 'mamba' is not supported; the nearest names that stoker runs are ",
        ),
        ("qwen2", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "'mistral4' is not supported"),
        ("qwen2", {"model_type": "gemma3", "text_config": 3}, "text_config must be an object"),
        ("qwen2", {"rope_scaling": {"type": "dynamic"}}, "'dynamic' is not supported; stoker runs default, "),
        ("qwen2", {"layer_types": ["mamba"] * 2}, "'mamba' is not supported; stoker runs full_attention, sliding"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types must be a list of 2"),
        ("qwen2", {"model_type": "qwen3", "head_dim": 16}, "q_norm.weight is missing"),
        ("qwen2", {"model_type": "mistral", "layer_types": None}, r"_proj.bias has no place"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers must be a list of whole numbers"),
        ("qwen3_5_text", {"linear_num_value_heads": 5}, "5 DeltaNet value heads cannot be shared evenly by 2"),
        ("qwen3_5_text", {"linear_value_head_dim": 48}, "must be a multiple of 32, not 48"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 3}, r"conv1d.weight has shape \[320, 1, 4\], but the config"),
        ("mixtral", {"num_experts_per_tok": 9}, "routes each token to 9 experts of 8"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "sets final_logit_softcapping, which is not supported"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "sets use_bidirectional_attention"),
        ("qwen2", {"model_type": "lfm4"}, "the nearest names that stoker runs are lfm3, lfm2, "),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "sets use_bidirectional_attention to 'all'"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "layer 2 has no layer to share with"),
        ("gemma4_text", {"per_layer_config": {"1": {"skip": True}}}, "per_layer_config sets skip"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.1]}, "sets time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "sets mlp_hidden_act to 'gelu'; only 'relu2' is supported"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "sets scoring_func to 'softmax'"),
        ("deepseek_v3", {"topk_group": 1}, "cannot come from topk_group 1 of n_group 4 groups of 8"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "sets qk_norm_type"),
        ("qwen4_text", {"indexer_compress_ratio": 3}, "indexer_compress_ratio must divide 32"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha must be 1.702"),
        ("gpt_oss", {"intermediate_size": 64}, r"gate_up_proj has shape \[8, 96, 320\], but the config implies"),
    ],
)
def test_refusals(tmp_path, model_type, changes, message):
    save_small(tmp_path, model_type)
    edit_config(tmp_path, **changes)
    assert re.search(message, refusal(trace, open_checkpoint(str(tmp_path))))


def test_a_tensor_stored_under_two_prefixes_is_refused(tmp_path):
    save_small(tmp_path, "qwen2")
    edit_tensors(tmp_path, lambda tensors: tensors | {"model.language_model.norm.weight": floats(96)})
    assert "model.language_model.norm.weight has no place" in refusal(trace, open_checkpoint(str(tmp_path)))
