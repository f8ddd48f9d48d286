"""Tiny checkpoints, edited to say things as the published ones do."""

import json
import sys

import pytest
import safetensors.torch
import torch

from stoker.checkpoint.open import open_checkpoint
from stoker.config import Config
from stoker.llm.bundle import open_bundle
from stoker.llm.report import describe_plan
from stoker.models import ignored_keys, trace
from stoker.planning.hardware import probe_host
from stoker.planning.planner import plan_model
from stoker.tune.base import Base
from stoker.tune.learner import Learner
from stoker.tune.settings import TuneSettings
from tests.checkpoint.builders import refusal
from tests.llm.adapters.test_results import assert_matches_peft
from tests.lora import edit_config, edit_tensors, save_adapter
from tests.models.families import SMALL
from tests.models.test_keys import configure
from tests.tiny import assert_matches_transformers, oracle_logprobs, random_tokens, save_tiny
from tests.tools.quantize.samples import convert

LOOP = {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 16, "is_varloop": False}
CODE = {"auto_map": {"AutoConfig": "configuration.Config"}}
# For each key, a published value and, if it could change the result, one that must be refused.
KEYS = {
    "inkling2_loop_text": {
        "loop_config": (LOOP, LOOP | {"share_cache": True}),
        "n_shared_experts": (0, 2),
        **dict.fromkeys(("use_value_norm_no_gamma", "attn_res_normalize_values", "use_gate_bias"), (True, False)),
        **dict.fromkeys(("q_bias", "o_bias", "pre_norm_pre_affine", "final_norm_pre_affine"), (False, True)),
    },
    "minimax_m2": {
        "attn_type_list": ([1, 1], [0, 1]),
        "layernorm_mlp_beta": (1.0, 0.5),
        "use_mtp": (True,),
        "mlp_intermediate_size": (8192,),
    },
    "lfm2": {
        **dict.fromkeys(("block_dim", "conv_dim", "conv_dim_out"), (96, 64)),
        **dict.fromkeys(("block_use_swiglu", "use_pos_enc"), (True, False)),
        "num_heads": (6, 3),
        "block_norm_eps": (1e-5, 1e-6),
        "block_use_xavier_init": (True,),
    },
    "nemotron_h": {
        "time_step_limit": ([0.0, sys.float_info.max], [0.0, 0.1]),
        "norm_eps": (1e-5, 1e-6),
        "time_step_rank": (512,),
    },
    "phi3": {"lm_head_bias": (False, True), "full_attn_mod": (1, 2), "interpolate_factor": (1, 4)},
    "qwen4_exp_text": {"mamba_ssm_dtype": ("float32",), "mtp": ({"hybrid": True, "num_hidden_layers": 1},)},
    "deepseek_v3": {"moe_layer_freq": (1, 2), "ep_size": (1,)},
}


def saved(folder, model_type, **changes):
    return save_tiny(folder, model_type, **SMALL[model_type] | changes)


@pytest.mark.parametrize("model_type", KEYS)
def test_keys_that_transformers_lacks_are_known_or_refused(tmp_path, model_type):
    saved(tmp_path, model_type)
    published = {key: values[0] for key, values in KEYS[model_type].items()}
    configure(tmp_path, **published, **{} if model_type.endswith("_text") else CODE)
    trace(checkpoint := open_checkpoint(str(tmp_path)))
    assert ignored_keys(checkpoint) == []
    for key, (_, *others) in KEYS[model_type].items():
        for value in others:
            configure(tmp_path, **published | {key: value})
            assert key in refusal(trace, open_checkpoint(str(tmp_path)))


def test_lfm3_calls_its_proportional_rope_default(tmp_path):
    model = saved(tmp_path, "lfm3")
    ropes = json.loads((tmp_path / "config.json").read_text())["rope_parameters"]
    configure(tmp_path, rope_parameters={kind: rope | {"rope_type": "default"} for kind, rope in ropes.items()})
    assert_matches_transformers(tmp_path, model, threads=1)
    assert_matches_transformers(convert(tmp_path, "f32", tmp_path / "model.gguf"), model, threads=1)
    learner = Learner(Base.open(Config(model=str(tmp_path))), TuneSettings(), torch.device("cpu"), "float32")
    tokens = random_tokens(40)
    assert oracle_logprobs(learner.adapted, tokens) == pytest.approx(oracle_logprobs(model, tokens), abs=1e-5)


def test_inkling_lists_its_sliding_layers_and_has_a_section_for_its_loop(tmp_path):
    model = saved(tmp_path, "inkling2_loop_text", loop_num_passes=2)
    absent = dict.fromkeys(("layer_types", "loop_layer_index_start", "loop_layer_index_end", "loop_num_passes"))
    loop = LOOP | {"num_passes": 2, "is_varloop": True}
    configure(tmp_path, local_layer_ids=[0, 2, 4, 6], loop_config=loop, **absent)
    assert_matches_transformers(tmp_path, model, threads=1)


def test_nemotron_h_has_an_older_name_for_the_width_of_a_head(tmp_path):
    saved(tmp_path, "nemotron_h")
    configure(tmp_path, head_dim=None, attention_head_dim=32)
    trace(checkpoint := open_checkpoint(str(tmp_path)))
    assert ignored_keys(checkpoint) == []


@pytest.mark.parametrize(
    ("model_type", "extras"),
    [
        ("gemma4_text", ["model.layers.5.self_attn.k_proj.weight", "model.audio_tower.output_proj.weight"]),
        ("deepseek_v3", ["model.layers.2.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]),
        ("nemotron_h", ["mtp.layers.1.final_layernorm.weight"]),
    ],
)
def test_stored_tensors_that_play_no_part(tmp_path, model_type, extras):
    def with_tensors(*names):
        safetensors.torch.save_file(tensors | {name: torch.ones(4) for name in names}, path)
        return open_checkpoint(str(tmp_path))

    saved(tmp_path, model_type)
    path = tmp_path / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    trace(with_tensors(*extras))
    assert "model.layers.9.eh_proj.weight has no place" in refusal(trace, with_tensors("model.layers.9.eh_proj.weight"))


@pytest.mark.parametrize("model_type", ["gemma4_text", "nemotron_h", "qwen4_exp_text", "inkling2_loop_text"])
def test_a_plan_counts_each_matrix_once_and_no_table(tmp_path, model_type):
    parameters = dict(saved(tmp_path, model_type).named_parameters())
    tables = sum(each.nbytes for name, each in parameters.items() if "tokens_per_layer" in name or "ngram_emb" in name)
    matrices = sum(each.nbytes for each in parameters.values() if each.ndim > 1) - tables
    bundle = open_bundle(Config(model=str(tmp_path)), headers_only=True)
    plan = plan_model(bundle.outline, probe_host())
    items = plan.budgets[0].items
    assert items["weights"] + items["experts"] == pytest.approx(matrices, rel=0.03)  # but for convolutions' taps
    assert ("stay on disk" in dict(describe_plan(bundle, plan)).get("Tables", "")) == bool(tables)


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_for_inkling_has_the_names_of_transformers_or_of_the_checkpoint(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = saved(base, "inkling2_loop_text")
    adapted = save_adapter(adapter, model)
    stored = safetensors.torch.load_file(adapter / "adapter_model.safetensors")  # PEFT loses some as it reads them
    adapted.load_state_dict({name.removesuffix("weight") + "default.weight": stored[name] for name in stored}, False)
    assert_matches_peft(base, adapter, model, adapted)

    adapted = save_adapter(adapter, model, target_modules=["q_proj.linear"])
    edit_tensors(adapter, lambda tensors: {name: each for name, each in tensors.items() if ".3." not in name})
    assert "no tensors for layers.3.attn.wq_du" in refusal(open_bundle, Config(model=str(base), lora=(f"a={adapter}",)))

    def as_stored(name):
        return name.replace("model.layers", "model.llm.layers").replace("self_attn.q_proj.linear", "attn.wq_du")

    adapted.save_pretrained(adapter)
    edit_tensors(adapter, lambda tensors: {as_stored(name): each for name, each in tensors.items()})
    edit_config(adapter, target_modules=["wq_du"])
    assert_matches_peft(base, adapter, model, adapted)
