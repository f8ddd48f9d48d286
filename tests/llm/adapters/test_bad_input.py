import pytest
import torch

import stoker
from stoker.config import Config, ServerConfig
from stoker.engine.request import Request, SamplingParams
from stoker.engine.validation import Limits, check_request
from stoker.errors import ConfigError, RequestError
from stoker.llm.bundle import open_program
from tests.checkpoint.builders import refusal
from tests.lora import edit_config, edit_tensors, save_adapter
from tests.models.families import SMALL
from tests.tiny import save_tiny

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def refused(tiny, folder):
    return refusal(stoker.LLM, tiny.base, lora={"a": folder})


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"trainable_token_indices": [0]},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [1]},
        {"fan_in_fan_out": True},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"from_the_future": 0},
        *({"init_lora_weights": name} for name in ("pissa", "pissa_niter_4", "olora", "loftq", "corda", "lora_ga")),
    ],
    ids=str,
)
def test_an_unsupported_option_is_refused_by_name(tiny, folder, options):
    edit_config(folder, **options)
    ((name, value),) = options.items()
    assert f"{name} = {value!r} is not supported; stoker runs " in refused(tiny, folder)


def test_an_unknown_option_that_is_switched_off_is_harmless(tiny, folder):
    edit_config(folder, use_future=False, future_config=None, future_pattern={})
    with stoker.LLM(tiny.base, lora={"a": folder}) as llm:
        assert llm.generate("a", adapter="a", max_tokens=1).choices[0].token_ids


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"r": 5}, "but the config gives rank 5"),
        ({"r": 0}, "r must give a whole number"),
        ({"rank_pattern": {"up_proj": "4"}}, "rank_pattern must give a whole number"),
        ({"rank_pattern": [4]}, "rank_pattern must be an object"),
        ({"lora_alpha": float("nan")}, "lora_alpha must give a number"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern is not a valid regular expression"),
        ({"use_rslora": "no"}, "use_rslora must be true or false"),
        ({"target_modules": [1]}, "target_modules must be a list of names"),
        ({"target_modules": ["q_proj"]}, "has tensors for model.layers.0.mlp.down_proj, which its target_modules"),
        ({"layers_to_transform": [0]}, "has tensors for model.layers.1."),
        ({"base_model_name_or_path": 3}, "base_model_name_or_path must be text"),
    ],
)
def test_a_bad_config(tiny, folder, options, cause):
    edit_config(folder, **options)
    assert cause in refused(tiny, folder)


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def setting(name, tensor):
    return lambda tensors: tensors | {name: tensor}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without(f"{QUERY}.lora_B"), "q_proj.lora_B.weight is missing"),
        (without("layers.1."), "has no tensors for layers.1.self_attn.q_proj"),
        (without("lora"), "matches nothing"),
        (renamed("model.layers", "visual.blocks"), "matches nothing"),
        (renamed("model.layers", "transformer.h"), "matches nothing in this model"),
        (renamed("layers.1", "layers.2"), "model.layers.2.mlp.down_proj, which is no linear layer of this model"),
        (renamed(f"{QUERY}.lora_B", f"{QUERY}.lora_C"), "lora_C.weight is not supported"),
        (setting(f"{QUERY}.lora_A.weight", torch.ones(4, 95)), "has shape [96, 95], and this model's [96, 96]"),
        (setting(f"{QUERY}.lora_B.weight", torch.ones(97, 4)), "has shape [97, 96], and this model's [96, 96]"),
        (setting(f"{QUERY}.lora_A.weight", torch.ones(4)), "has shape [4], but the config gives rank 4"),
        (setting(f"{QUERY}.lora_A.weight", torch.full((4, 96), torch.inf)), "not finite"),
        (setting("base_model.model.lm_head.weight", torch.ones(300, 96)), "replaces or resizes lm_head"),
        (setting("base_model.model.model.embed_tokens.weight", torch.ones(301, 96)), "resizes embed_tokens"),
    ],
)
def test_bad_tensors(tiny, folder, change, cause):
    edit_tensors(folder, change)
    assert cause in refused(tiny, folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_embeddings_are_refused(tiny, tmp_path):
    save_adapter(tmp_path, tiny.model, target_modules=["embed_tokens", "q_proj"])
    assert "lora_embedding_A is not supported; stoker runs the lora_A and lora_B" in refused(tiny, tmp_path)


def test_routed_experts_are_refused(tmp_path, folder):
    save_tiny(tmp_path / "moe", "qwen3_moe", **SMALL["qwen3_moe"])
    edit_tensors(folder, renamed("mlp.", "mlp.experts.0."))
    assert "routed experts are not supported" in refusal(stoker.LLM, tmp_path / "moe", lora={"a": folder})


def test_missing_and_broken_files(tiny, folder):
    weights = folder / "adapter_model.safetensors"
    assert "is a file; name the adapter's folder" in refused(tiny, weights)
    assert "is not a PEFT adapter" in refused(tiny, tiny.base)
    assert "no such file or folder" in refused(tiny, folder / "absent")
    weights.write_bytes(weights.read_bytes()[:-5])
    assert "truncated" in refused(tiny, folder)
    weights.rename(folder / "adapter_model.bin")
    assert "pickled adapter_model.bin is not supported" in refused(tiny, folder)
    assert "pickled adapter_model.bin is not supported" in refusal(stoker.LLM, folder)


def test_a_base_that_cannot_be_found(folder):
    for base, cause in ((None, "no base_model_name_or_path"), (str(folder / "gone"), "base cannot be opened")):
        edit_config(folder, base_model_name_or_path=base)
        message = refusal(stoker.LLM, folder)
        assert cause in message
        assert f"--lora NAME={folder}" in message


@pytest.mark.parametrize("lora", [("path",), ("=path",), ("a=",), ("a=x", "a=y"), ("served=x",)])
def test_bad_names(lora):
    with pytest.raises(ConfigError, match=r"NAME=PATH|is taken"):
        ServerConfig(model="m", served_model_name="served", lora=lora)


@pytest.mark.parametrize("field", [{"adapter": 2}, {"adapter": -2}, {"adapter": "a"}, {"marks": [4]}, {"marks": [0.5]}])
def test_the_engine_checks_adapters_and_marks(field):
    with pytest.raises(RequestError, match=f"{next(iter(field))} must be a whole number"):
        check_request(Request("id", [1, 2, 3], SamplingParams(), **field), Limits(16, 16, 0, adapters=2))


def test_commands_that_apply_no_adapter_say_so(tiny, folder):
    with pytest.raises(ConfigError, match="does not apply adapters"):
        open_program(Config(model=str(tiny.base), lora=(f"a={folder}",)))
    assert "holds an adapter, not a whole model" in refusal(open_program, Config(model=str(folder)))
