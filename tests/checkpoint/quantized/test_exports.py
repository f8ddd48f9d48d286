"""The families' quantised exports in their published layouts, against the same weights decoded."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.core_model_loading import Inkling2LoopDequantizeExperts

from stoker.checkpoint.open import open_checkpoint, open_headers
from stoker.models import trace
from stoker.models.mtp import trace_mtp
from tests.checkpoint.builders import refusal
from tests.checkpoint.quantized.schemes import F8, SCHEMES, assert_same_values, random_bytes, save, under
from tests.checkpoint.quantized.test_models import config_of
from tests.models.families import GEMMA4_MOE, SMALL
from tests.tiny import open_runner, random_tokens, run_alone, save_tiny

WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
HEADS = {"num_attention_heads": 4, "head_dim": 32}
DELTA = WIDE | HEADS | {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 128}
# As DeepSeek's 576, the rows of kv_a_proj_with_mqa end within a block. So do each head's in kv_b_proj.
LATENT = WIDE | {"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128}
SIZES = {
    "deepseek_v3": LATENT,
    "glm4_moe_lite": LATENT,
    "glm4_moe": WIDE | HEADS,
    "minimax_m2": WIDE | HEADS,
    "qwen3_next": DELTA,
    "qwen4_exp_text": DELTA | {"ple_embed_dim": 640, "hc_lowrank": 128},  # the table's rows are 160 wide
    "gemma4_text": GEMMA4_MOE,
}
BLOCK = SCHEMES["fp8-block-f32"]
MINIMAX = replace(BLOCK, settings=BLOCK.settings | {"fmt": "float8_e4m3fn"})
EXPORTS = {
    "deepseek_v3": ["fp8-block-f32", "modelopt-nvfp4", "awq-64-bf16"],
    "glm4_moe_lite": ["compressed-int4-zero-points"],
    "glm4_moe": ["compressed-fp8-channel", "gptq-128"],
    "minimax_m2": ["own", "modelopt-nvfp4"],
    "qwen3_next": ["fp8-block-f32", "awq-128"],
    "gemma4_text": ["modelopt-nvfp4", "modelopt-fp8", "compressed-int4-zero-points"],
    "nemotron_h": ["modelopt-nvfp4", "modelopt-fp8"],
    "phi3": ["compressed-int4-zero-points"],
}
MATRIX = re.compile(r"(?!.*(router|in_proj_[ab])).*layers\..*(_proj\w*|\.w[123])\.weight")


class Export:
    """`decoded` and `stored` start as the tensors that transformers saves."""

    def __init__(self, folder, model_type, **changes):
        save_tiny(folder / "decoded", model_type, **SMALL[model_type] | SIZES.get(model_type, {}) | changes)
        torch.manual_seed(1)  # of the codes; under some, a router's scores tie
        self.folder, self.config = folder, config_of(folder / "decoded")
        tensors = safetensors.torch.load_file(folder / "decoded" / "model.safetensors")
        self.decoded = {name: each.clone() for name, each in tensors.items()}
        self.stored = dict(self.decoded)

    def unstack(self):
        """As ModelOpt and llm-compressor do."""
        for name in [name for name in self.stored if name.endswith("experts.gate_up_proj")]:
            experts = name.removesuffix(".gate_up_proj")
            stacks = *self.stored.pop(name).chunk(2, 1), self.stored.pop(f"{experts}.down_proj")
            for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
                self.stored |= {f"{experts}.{i}.{part}_proj.weight": each.clone() for i, each in enumerate(stack)}
        self.decoded = dict(self.stored)

    def quantize(self, scheme):
        self.unstack()
        for name in filter(MATRIX.fullmatch, list(self.stored)):
            parts, self.decoded[name] = scheme.module(*self.stored.pop(name).shape)
            self.stored |= under(name.removesuffix(".weight"), parts)

    def check(self, settings, exact):
        """Weight by weight, as the family cuts them, and then through the kernels."""
        folders = (
            save(self.folder, self.stored, settings, self.config),
            save(self.folder / "decoded", self.decoded, None, self.config),
        )
        ours, theirs = (trace(open_checkpoint(folder)) for folder in folders)
        assert trace(open_headers(folders[0])).weight_bytes() == ours.weight_bytes() != theirs.weight_bytes()
        for one, other in zip(ours.projections(), theirs.projections(), strict=True):
            assert_same_values(one.weight.floats(), torch.from_numpy(other.weight.floats()))

        def logits(folder, **settings):
            return run_alone(open_runner(folder, kv_cache_dtype="f32", threads=1, **settings)[1], random_tokens(40), 19)

        expected = logits(folders[1])
        np.testing.assert_allclose(logits(folders[0], backend="native" if exact else "torch"), expected, atol=1e-4)
        if not exact:  # the native kernels round activations, which should cost no more than Q8_0 does
            noise = np.median(np.abs(logits(folders[1], quant="q8_0") - expected))
            assert np.median(np.abs(logits(folders[0]) - expected)) < 2 * noise


@pytest.mark.parametrize(("model_type", "name"), [(each, name) for each in EXPORTS for name in EXPORTS[each]])
def test_an_export(tmp_path, model_type, name):
    export, scheme = Export(tmp_path, model_type), MINIMAX if name == "own" else SCHEMES[name]
    export.quantize(scheme)
    export.check(scheme.settings, exact=scheme.format.startswith("F8"))


@pytest.mark.parametrize(("table", "shared"), [("modelopt-fp8", "weight_scale"), ("modelopt-nvfp4", "weight_scale_2")])
def test_the_shards_of_flash_nexts_table_share_a_scale(tmp_path, table, shared):
    export = Export(tmp_path, "qwen4_exp_text")
    export.quantize(BLOCK)
    shards = sorted(name for name in export.stored if ".shard_" in name)
    rows = [len(export.stored.pop(name)) for name in shards]
    parts, values = SCHEMES[table].module(sum(rows), 160)
    export.stored[shards[0].replace("shard_0.weight", shared)] = parts.pop(shared).reshape(1)
    export.decoded |= {name: each.clone() for name, each in zip(shards, values.split(rows), strict=True)}
    for part in parts.keys() - {"input_scale"}:
        pieces = zip(shards, parts[part].split(rows), strict=True)
        export.stored |= {name.removesuffix("weight") + part: each.clone() for name, each in pieces}
    layers = {"mtp.layers.0.mlp.experts": {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}}
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    export.check(BLOCK.settings if table == "modelopt-fp8" else mixed, exact=True)


@pytest.mark.parametrize("name", ["fp8-block-f32", "modelopt-nvfp4"])
def test_a_quantised_mtp_head_has_its_scales_or_is_refused_alone(tmp_path, name):
    def head(folder):
        return trace_mtp(checkpoint := open_checkpoint(folder), trace(checkpoint))

    export, scheme = Export(tmp_path, "qwen4_exp_text"), SCHEMES[name]
    for key, tensor in list(export.stored.items()):
        if found := re.search(r"(layers\.1|hyper_connection_mixer)\..*", key):
            export.stored["mtp." + found[0].replace("layers.1", "layers.0")] = tensor.clone()
    for part, width in (("embedding", 128), ("hidden", 512)):
        export.stored[f"mtp.fc_{part}.weight"] = torch.randn(128, 128)
        export.stored[f"mtp.pre_fc_norm_{part}.weight"] = torch.randn(width)
    export.quantize(scheme)
    ours = head(save(tmp_path, export.stored, scheme.settings, export.config))
    theirs = head(save(tmp_path / "decoded", export.decoded, None, export.config))
    assert scheme.format in ours.weight_bytes()
    for one, other in zip(ours.projections(), theirs.projections(), strict=True):
        assert_same_values(one.weight.floats(), torch.from_numpy(other.weight.floats()))

    unscaled = {key: each for key, each in export.stored.items() if not re.match(r"mtp.*o_proj.weight_scale", key)}
    trace(open_checkpoint(folder := save(tmp_path, unscaled, scheme.settings, export.config)))
    assert "is missing" in refusal(head, folder)


def test_granites_stacked_fp8_experts(tmp_path):
    export, scheme = Export(tmp_path, "granitemoehybrid"), SCHEMES["compressed-fp8-channel"]
    for name in [name for name in export.stored if re.search("moe.*put_linear", name)]:
        experts, rows, columns = export.stored[name].shape
        parts, values = scheme.module(experts * rows, columns)
        export.decoded[name] = values.view(experts, rows, -1)
        export.stored |= {name + end: parts["weight" + end].view(experts, rows, -1) for end in ("", "_scale")}
    export.check(scheme.settings, exact=True)


def inkling_stack(four_bits, experts, rows, columns):
    """Its tensors by the ends of their names, and its values."""
    if four_bits:
        parts = {"": random_bytes(experts, rows, columns // 2)}
        parts["_scale"] = (100 + 300 * torch.rand(experts, rows, columns // 16)).to(F8)
        parts |= {"_amax": 0.2 + 0.2 * torch.rand(experts), "_outer_scale_denominator": torch.tensor([6.0 * 448])}
    else:
        parts = {"": (64 * torch.randn(experts, rows, columns)).to(F8)}
        parts["_scale"] = 116 + random_bytes(experts, rows, columns // 32) % 3
    model = torch.nn.Linear(1, 1)  # whose type the values take
    ends = ["", "_scale", "_amax", "_outer_scale_denominator"]
    return parts, Inkling2LoopDequantizeExperts().convert(parts, ends, ["values"], model, "weight")["values"]


@pytest.mark.parametrize("four_bit_layers", [0, 5])
def test_inklings_nvfp4_and_mxfp8_experts(tmp_path, four_bit_layers):
    export = Export(tmp_path, "inkling2_loop_text")
    for name in [name for name in export.stored if name.endswith(("w13_weight", "w2_weight"))]:
        layer = int(re.search(r"layers\.(\d+)", name)[1])
        parts, export.decoded[name] = inkling_stack(layer < four_bit_layers, *export.stored[name].shape)
        export.stored |= {name + end: each for end, each in parts.items()}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quant_method": "inkling2", "model": {}}))
    export.check({"quant_method": "modelopt", "quant_algo": "NVFP4"} if four_bit_layers else None, not four_bit_layers)


@pytest.mark.parametrize("four_bits", [True, False])
def test_every_part_of_a_stack_is_required_and_its_shape_is_checked(tmp_path, four_bits):
    parts = {f"e.w2_weight{end}": each for end, each in inkling_stack(four_bits, 3, 16, 64)[0].items()}
    for name in parts.keys() - {"e.w2_weight"}:
        rest = {key: each for key, each in parts.items() if key != name}
        for tensors in (rest, rest | {name: torch.cat([parts[name], parts[name]])}):
            assert f"the tensor {name} " in refusal(
                open_checkpoint, save(tmp_path, tensors, {"quant_method": "inkling2"})
            )
