"""Ollama's dialect of GGUF. Its own converter names some keys and tensors differently, and leaves others out."""

import re
from collections.abc import Callable
from dataclasses import replace

from stoker.checkpoint.gguf.families.blocks import SIGMOID_GATING
from stoker.checkpoint.gguf.header import Array, Header, Metadata
from stoker.checkpoint.tensors import TensorEntry

Tensors = list[TensorEntry]
_OTHER_MODELS = (
    "v.",
    "mm.",
    "a.",
    "model.vision_tower.",
    "mtp.",
)  # towers and draft heads, which share the model's file
_UNUSED_KEYS = re.compile(
    r"(vision|audio|mm)\..*|(image|vision_start|vision_end)_token_(id|index)|spatial_merge_size|attention\.head_dim"
    r"|multimodal_projector_bias|projector_hidden_act|mrope_sections|rope\.mrope_(section|interleaved)"
    r"|tokenizer\.ggml\.(add_(padding|unknown|mask)_token|bos_token_ids)"
)
_KEYS = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_PRE = "tokenizer.ggml.pre"
_GEMMA3_SIGNS = (
    *("gemma3.mm.tokens_per_image", "gemma3.vision.block_count", "gemma3.rope.global.freq_base"),
    *("gemma3.rope.local.freq_base", "tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
)


def standardised(header: Header) -> Header:
    """As llama.cpp's converter would have written it. One that it did write is unchanged."""
    metadata = Metadata(header.metadata.file, dict(header.metadata.values))
    prefix = metadata.get_or("general.architecture", "")
    if prefix not in _DIALECTS:
        return header
    values = metadata.values
    for theirs, ours in _KEYS.items():
        if f"{prefix}.{theirs}" in values:
            values.setdefault(f"{prefix}.{ours}", values[f"{prefix}.{theirs}"])
    for key, neutral in (("rope.scaling.type", ("", "default")), ("rope.scaling.mscale", (1,))):
        if values.get(f"{prefix}.{key}") in neutral:
            del values[f"{prefix}.{key}"]
    tensors = [tensor for tensor in header.tensors if not tensor.name.startswith(_OTHER_MODELS)]
    if mend := _DIALECTS[prefix]:
        tensors = mend(metadata, prefix, tensors)
    prefix = metadata.require("general.architecture", str)
    for key in list(values):
        if (name := key.removeprefix(f"{prefix}.")) in _KEYS or _UNUSED_KEYS.fullmatch(name):
            del values[key]
    return Header(metadata, tensors, any(tensor.name.startswith("v.") for tensor in header.tensors))


def _llama(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    if metadata.values.get(_PRE) == "default" and "<|start_header_id|>" in metadata.strings("tokenizer.ggml.tokens"):
        metadata.values[_PRE] = "llama-bpe"
    return tensors


def _llama4(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    _require(metadata, "llama4.attention.chunk_size", 8192)
    _require(metadata, "llama4.use_qk_norm", metadata.get("llama4.expert_count", int) != 128)
    return tensors


def _mistral3(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    is_ollamas = any(key.startswith(("mistral3.vision.", "mistral3.rope.scaling_beta")) for key in metadata.values)
    if is_ollamas and metadata.values.get(_PRE) in (None, "default"):
        metadata.values[_PRE] = "tekken"
    return tensors


def _gemma3(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    values = metadata.values
    if not any(key in values for key in _GEMMA3_SIGNS):
        return tensors
    values.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    values.setdefault("gemma3.rope.freq_base", 1e6)
    values.setdefault("tokenizer.ggml.add_space_prefix", False)
    context = metadata.get_or("gemma3.context_length", 0)
    if metadata.get_or("gemma3.attention.sliding_window", 0) < context:  # or it only borrows the architecture
        values.pop("gemma3.final_logit_softcapping", None)  # Gemma 2's, which the first files have by mistake
        if context >= 131072 or metadata.get("gemma3.block_count", int) in (34, 48, 62):  # 4B, 12B and 27B
            values.setdefault("gemma3.rope.scaling.factor", 8.0)
    return tensors


def _qwen35(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    if prefix == "qwen35moe" and any(".ssm_ba." in tensor.name for tensor in tensors):  # its name for an import of Next
        _rename_architecture(metadata, prefix, prefix := "qwen3next")
        metadata.values[_PRE] = "qwen2"
    _require(metadata, f"{prefix}.ssm.v_head_reordered", prefix != "qwen3next")
    key = f"{prefix}.attention.head_count_kv"
    if isinstance(listed := metadata.values.get(key), Array):  # with 0 for each DeltaNet layer
        heads = metadata.numbers(key, listed.count).tolist()
        if 0 in heads and len(set(heads)) == 2:
            metadata.values[key] = max(heads)
            metadata.values.setdefault(f"{prefix}.full_attention_interval", heads.index(max(heads)) + 1)
    return _renamed(tensors, {r"\.ssm_dt$": ".ssm_dt.bias"})


def _gpt_oss(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    values = metadata.values
    if any(".ffn_gate_up_exps." in tensor.name for tensor in tensors):
        raise metadata.file.error("has the experts of Ollama's first gpt-oss files; pull the model again")
    _rename_architecture(metadata, prefix, "gpt-oss")
    values[_PRE] = "gpt-4o"
    values.setdefault("gpt-oss.rope.scaling.type", "yarn")
    for tensor in tensors:
        if tensor.name == "blk.0.ffn_gate_exps.weight" and len(tensor.shape) == 3:
            values.setdefault("gpt-oss.expert_feed_forward_length", tensor.shape[1])
    names = {
        r"\.attn_out\.": ".attn_output.",
        r"\.ffn_norm\.": ".post_attention_norm.",
        r"\.attn_sinks$": ".attn_sinks.weight",
    }
    return _renamed(tensors, names)


def _gemma4(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    if metadata.values.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in metadata.values:
        metadata.values["tokenizer.ggml.model"] = "gemma4"
    return _renamed(tensors, {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"})


def _lfm2(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    if "output_norm.weight" not in shapes:
        return tensors
    metadata.values[_PRE] = "lfm2"
    if gate := shapes.get("blk.0.ffn_gate.weight"):  # the key has the config's width, before its adjustment
        metadata.values[f"{prefix}.feed_forward_length"] = gate[0]
    return _renamed(tensors, {r"^output_norm\.": "token_embd_norm."})


def _nemotron(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    for tensor in tensors:
        if tensor.name.endswith(".ffn_latent_in.weight") and tensor.shape:
            metadata.values.setdefault(f"{prefix}.moe_latent_size", tensor.shape[0])
    if prefix == "nemotron_h_omni":
        has_experts = metadata.get(f"{prefix}.expert_count", int)
        _rename_architecture(metadata, prefix, "nemotron_h_moe" if has_experts else "nemotron_h")
    return _renamed(tensors, {r"\.ffn_latent_in\.": ".ffn_latent_down.", r"\.ffn_latent_out\.": ".ffn_latent_up."})


def _glm4_moe_lite(metadata: Metadata, prefix: str, tensors: Tensors) -> Tensors:
    for key in ("key_length_mla", "value_length_mla"):  # which it gives as the latent's, and the usual keys as a head's
        metadata.values.pop(f"{prefix}.attention.{key}", None)
    metadata.values.setdefault(f"{prefix}.expert_gating_func", SIGMOID_GATING)
    metadata.values[_PRE] = "glm4"
    _rename_architecture(metadata, prefix, "deepseek2")
    return tensors


def _rename_architecture(metadata: Metadata, old: str, new: str) -> None:
    values = metadata.values
    for key in [key for key in values if key.startswith(f"{old}.")]:
        values[new + key.removeprefix(old)] = values.pop(key)
    values["general.architecture"] = new


def _require(metadata: Metadata, key: str, only: object) -> None:
    if (value := metadata.values.pop(key, only)) != only:
        raise metadata.file.error(f"sets {key} to {value}, which is not supported")


def _renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    for pattern, name in names.items():
        tensors = [replace(tensor, name=re.sub(pattern, name, tensor.name)) for tensor in tensors]
    return tensors


_DIALECTS: dict[str, Callable[[Metadata, str, Tensors], Tensors] | None] = {
    "llama": _llama,
    "llama4": _llama4,
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "qwen2": None,
    "qwen3": None,
    "qwen3moe": None,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "qwen3next": _qwen35,
    "gptoss": _gpt_oss,
    "gemma4": _gemma4,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2,
    "nemotron_h": _nemotron,
    "nemotron_h_moe": _nemotron,
    "nemotron_h_omni": _nemotron,
    "glm4moelite": _glm4_moe_lite,
    "deepseek2": None,
}
