import copy
import shutil

import numpy as np
import pytest
import torch
import transformers

import stoker
from stoker import _native
from stoker.backends.runner import Chunk
from stoker.backends.runners import load_runner
from stoker.checkpoint.open import open_adapter
from stoker.config import Config
from stoker.graph.adapters import adapt_program
from stoker.graph.ops.products import GatedLinear
from stoker.llm.bundle import open_program
from tests.lora import edit_config, edit_tensors, save_adapter
from tests.models.families import SMALL
from tests.models.gguf_files import save_gguf
from tests.tiny import SHAPE, oracle_logprobs, random_tokens, randomize, save_tiny, save_tokenizer

PROMPT = random_tokens(70)
EXACT = {"kv_cache_dtype": "f32", "max_num_batched_tokens": 48, "kv_cache_memory": 64 << 20}
SAMPLING = {"max_tokens": 6, "logprobs": 5, "seed": 0, "temperature": 1.0, "ignore_eos": True}


def worst_error(result, oracle):
    errors = []
    for choice in result.choices:
        expected = oracle_logprobs(oracle, PROMPT + choice.token_ids)
        errors += [each.logprob - expected[at, each.token_id] for at, each in enumerate(result.prompt_logprobs[1:])]
        for at, step in enumerate(choice.logprobs, len(PROMPT) - 1):
            errors += [logprob - expected[at, token] for token, logprob in step.top]
    return np.abs(errors).max()


def assert_matches_peft(path, folder, base, oracle):
    with stoker.LLM(path, lora={"a": folder}, **EXACT) as llm:
        result = llm.generate(PROMPT, adapter="a", prompt_logprobs=0, n=2, **SAMPLING)
    assert worst_error(result, oracle) < 1e-4
    assert worst_error(result, base) > 0.01


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following rank_pattern")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 1},
        {"r": 64, "use_rslora": True},
        {"rank_pattern": {"q_proj": 7, r"^model\.layers\.1\..*": 2, "proj": 3}, "alpha_pattern": {"down_proj": 0.5}},
        {"target_modules": ["q_proj", "gate_proj"], "layers_to_transform": 0},
        {"target_modules": ["o_proj"], "layers_to_transform": [1], "layers_pattern": "layers"},
        {"target_modules": r".*\.(k|v|down)_proj", "exclude_modules": ["layers.0.self_attn.k_proj"]},
        {"target_modules": ["lm_head", "q_proj"]},
        {"task_type": "CAUSAL_LM", "lora_dropout": 0.5, "init_lora_weights": "gaussian"},
        *({"init_lora_weights": name} for name in (False, "orthogonal", "mica", "nora")),
    ],
    ids=str,
)
def test_options_match_peft(tiny, tmp_path, options):
    assert_matches_peft(tiny.base, tmp_path, tiny.model, save_adapter(tmp_path, tiny.model, **options))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings", "targets"),
    [
        ("qwen3_5_text", {}, "all-linear"),
        ("qwen3_5_moe_text", {}, r".*(_attn\.(\w+_proj|in_proj_\w+)|shared_expert\.\w+_proj|shared_expert_gate)"),
        ("qwen2", {}, "all-linear"),
        ("gemma3_text", {}, "all-linear"),
        ("granite", {"logits_scaling": 2.0, "tie_word_embeddings": True}, ["lm_head", "o_proj"]),
    ],
)
def test_families_match_peft(tmp_path, family, settings, targets):
    model = save_tiny(tmp_path / "base", family, **SMALL.get(family, {}) | settings)
    model.name_or_path = str(tmp_path / "base")
    oracle = save_adapter(tmp_path / "lora", model, target_modules=targets)
    assert_matches_peft(tmp_path / "base", tmp_path / "lora", model, oracle)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_a_gguf_base_whose_file_reorders_rows_and_columns(tmp_path, family):
    path, model = save_gguf(tmp_path / "base", family)
    assert_matches_peft(path, tmp_path / "lora", model, save_adapter(tmp_path / "lora", model))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_saved_copy_of_the_head_may_be_rounded(tiny, tmp_path):
    oracle = save_adapter(tmp_path, tiny.model, target_modules=["lm_head"])
    head = "base_model.model.lm_head.base_layer.weight"
    edit_tensors(tmp_path, lambda tensors: tensors | {head: tensors[head].bfloat16()})
    assert_matches_peft(tiny.base, tmp_path, tiny.model, oracle)


def test_an_adapter_trained_on_the_whole_of_a_multimodal_model(tmp_path, caplog):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 96}
    config = transformers.Qwen3_5Config(text_config=copy.deepcopy(SHAPE | SMALL["qwen3_5_text"]), vision_config=vision)
    model = randomize(transformers.Qwen3_5ForConditionalGeneration(config))
    model.save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base")
    oracle = save_adapter(tmp_path / "lora", model, rank_pattern={r"language_model\.layers\.0\..*": 2})
    with caplog.at_level("INFO", "stoker"):
        assert_matches_peft(tmp_path / "base", tmp_path / "lora", model, oracle)
    assert "tensors of the vision tower" in caplog.text


@pytest.mark.parametrize("prefix", ["", "model.language_model.", "language_model.model."])
def test_any_wrapper_of_the_text_model_will_do(tiny, folder, prefix):
    edit_config(folder, target_modules=r".*_proj")
    edit_tensors(folder, lambda all: {name.replace("model.layers", prefix + "layers"): all[name] for name in all})
    assert_matches_peft(tiny.base, folder, tiny.model, tiny.oracles["wide"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_adapters(tiny, folder, dtype):
    edit_tensors(folder, lambda tensors: {name: tensor.to(dtype) for name, tensor in tensors.items()})
    oracle = copy.deepcopy(tiny.oracles["wide"])
    for name, parameter in oracle.named_parameters():
        if "lora_" in name:
            parameter.data = parameter.data.to(dtype).float()
    assert_matches_peft(tiny.base, folder, tiny.model, oracle)


def test_a_quantised_base(tiny):
    with stoker.LLM(tiny.base, lora=tiny.lora, quant="q8_0", **EXACT) as llm:
        plain, adapted = llm.generate([PROMPT] * 2, adapter=[None, "wide"], prompt_logprobs=0, **SAMPLING)
    rounding = worst_error(plain, tiny.model)
    assert worst_error(adapted, tiny.oracles["wide"]) < 2 * rounding < worst_error(adapted, tiny.model) / 4


@pytest.mark.parametrize("isa", _native.instruction_sets())
@pytest.mark.parametrize("quant", [None, "q4_0"])
def test_logits_do_not_depend_on_what_else_is_loaded_or_in_the_batch(tiny, isa, quant):
    config = Config(model=str(tiny.base), quant=quant, kv_cache_memory=64 << 20)
    program = open_program(config)[1]
    wide, narrow = (open_adapter(str(path)) for path in tiny.lora.values())

    def logits(loaded, chosen):
        runner = load_runner(config, adapt_program(program, loaded), isa=isa)[0]
        chunks = [Chunk(PROMPT[:23], 0, [[page]], adapter=index) for page, index in enumerate(chosen)]
        blocks = [block.copy() for block in runner.logits(chunks, range(23 * len(chunks)))]
        return np.concatenate(blocks).reshape(len(chunks), 23, -1)

    alone = np.concatenate([logits([], [-1]), logits([wide], [0]), logits([narrow], [0])])
    assert len({each.tobytes() for each in alone}) == 3
    assert np.array_equal(logits([wide, narrow], [1, -1, 0, 1]), alone[[2, 0, 1, 2]])


def test_only_what_an_adapter_touches_is_unfused(tiny, tmp_path):
    save_adapter(tmp_path, tiny.model, target_modules=["up_proj"], layers_to_transform=[1])
    program = adapt_program(open_program(Config(model=str(tiny.base)))[1], [open_adapter(str(tmp_path))])
    fused = [op.projections[0].name for op in program.ops if isinstance(op, GatedLinear)]
    assert fused == ["model.layers.0.mlp.gate_proj"]


def test_the_same_content_shares_its_cache_and_memory_and_other_content_never_does(tiny, folder, tmp_path):
    edit_config(folder, lora_dropout=0.3)
    edit_config(shutil.copytree(folder, tmp_path / "rescaled"), use_rslora=True)
    save_adapter(tmp_path / "retrained", tiny.model, seed=5, lora_alpha=16)
    lora = {"wide": tiny.lora["wide"], "rescaled": tmp_path / "rescaled", "retrained": tmp_path / "retrained"}
    with stoker.LLM(tiny.base, lora=lora | {"reference": folder}, **EXACT) as llm:
        *distinct, reference = (llm.generate(PROMPT, adapter=name, **SAMPLING) for name in (None, *lora, "reference"))
    assert [each.cached_tokens for each in distinct] == [0] * 4
    assert len({each.choices[0].logprobs[0].top for each in distinct}) == 4
    assert (reference.cached_tokens, reference.choices) == (len(PROMPT) - 1, distinct[1].choices)

    program = open_program(Config(model=str(tiny.base)))[1]
    references = [open_adapter(str(path)) for path in (folder, lora["wide"])]
    size = sum(4 * each.numel() for name, each in tiny.oracles["wide"].named_parameters() if "lora_" in name)
    assert adapt_program(program, references).weight_bytes()["adapters"] == size
