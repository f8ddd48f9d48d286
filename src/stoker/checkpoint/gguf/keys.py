"""What is done with each GGUF key: it is honoured, known to be harmless, or refused. Any other is reported.

Keys that follow the architecture's name are listed without it, and `*` stands for any text.
"""

from fnmatch import fnmatchcase
from typing import Literal

from stoker.checkpoint.gguf.header import Metadata
from stoker.checkpoint.gguf.schema import Architecture

Treatment = Literal["honoured", "harmless", "refused", "advice"]

# Beside each architecture's own settings.
_HONOURED = """
    general.architecture general.alignment split.* stoker.decisions stoker.embedding stoker.tokenizer stoker.trained_on
    general.sampling.temp general.sampling.top_k general.sampling.top_p general.sampling.min_p
    general.sampling.penalty_repeat
    stoker.question_heads stoker.pointer_delimiters decision.type decision.temperature.* decision.score_bias.*
    expert_count nextn_predict_layers pooling_type attention.temperature_scale attention.recurrent_layers
    rope.dimension_count rope.scale_linear rope.scaling.type rope.scaling.factor rope.scaling.attn_factor
    rope.scaling.original_context_length rope.scaling.yarn_log_multiplier rope.scaling.yarn_ext_factor
    rope.scaling.yarn_attn_factor rope.scaling.yarn_beta_fast rope.scaling.yarn_beta_slow rope.scaling.yarn_truncate
    rope.dimension_sections tokenizer.chat_template tokenizer.chat_template.tool_use
    tokenizer.ggml.model tokenizer.ggml.pre tokenizer.ggml.tokens tokenizer.ggml.token_type
    tokenizer.ggml.scores tokenizer.ggml.merges tokenizer.ggml.add_bos_token tokenizer.ggml.add_eos_token
    tokenizer.ggml.add_space_prefix tokenizer.ggml.normalizer.nfc tokenizer.ggml.bos_token_id
    tokenizer.ggml.eos_token_id tokenizer.ggml.eot_token_id tokenizer.ggml.eom_token_id
    tokenizer.ggml.unknown_token_id tokenizer.ggml.padding_token_id tokenizer.ggml.mask_token_id
    tokenizer.ggml.fim_pad_token_id tokenizer.ggml.fim_rep_token_id tokenizer.ggml.fim_sep_token_id
    tokenizer.ggml.metaspace.prepend_scheme tokenizer.ggml.eos_token_ids tokenizer.ggml.suppress_tokens
    tokenizer.ggml.remove_extra_whitespaces tokenizer.ggml.precompiled_charsmap
"""
_DESCRIPTIONS = """
    general.type general.name general.author general.version general.organization general.finetune general.basename
    general.description general.quantized_by general.size_label general.license* general.url general.doi general.uuid
    general.repo_url general.source.* general.base_model.* general.dataset* general.tags general.languages
    general.file_type general.quantization_version general.parameter_count quantize.* imatrix.*
    general.tensor_extra.* tokenizer.chat_templates tokenizer.huggingface.json
"""
# Every tensor's shape is checked, and a tensor that has no place is refused.
_SIZES_OF_TENSORS = """
    vocab_size features_length *feed_forward_length embedding_length_* leading_dense_block_count moe_* *_feat_in
    *_feat_out expert_used_count expert_shared_count interleave_moe_layer_step full_attention_interval
    decoder_* time_*_extra_dim token_shift_count altup.* ssm.* kda.* wkv.* posnet.* convnext.* shortconv.*
    classifier.output_labels attention.value_length* attention.key_length_* attention.*lora_rank
    attention.relative_buckets_count attention.shared_kv_layers attention.group_norm_* xielu.*
"""
# Converters copy these from configs in which they have no effect, and llama.cpp does not read them either.
_INERT = """
    attention.layer_norm_epsilon attention.sliding_window attention.sliding_window_pattern rope.freq_base_swa
    rope.dimension_count_swa rope.scaling.finetuned attention.rope_pattern
"""
# For images, for filling in the middle, for tidying decoded text, for templates that no request can name, or for
# an encoder's special tokens, which its kind implies.
_UNUSED_FEATURES = """
    n_deepstack_layers deepstack_mapping
    tokenizer.ggml.fim_pre_token_id tokenizer.ggml.fim_suf_token_id tokenizer.ggml.fim_mid_token_id
    tokenizer.ggml.prefix_token_id tokenizer.ggml.suffix_token_id tokenizer.ggml.middle_token_id
    tokenizer.ggml.token_type_count tokenizer.ggml.seperator_token_id tokenizer.ggml.cls_token_id
    tokenizer.ggml.add_sep_token tokenizer.ggml.clean_spaces tokenizer.rwkv.world tokenizer.chat_template.*
"""
_HARMLESS = _DESCRIPTIONS + _SIZES_OF_TENSORS + _INERT + _UNUSED_FEATURES

_SWITCHES = """
    attention.max_alibi_bias attention.clamp_kqv attention.scale attention.temperature_length attn_logit_softcapping
    router_logit_softcapping final_logit_softcapping use_parallel_residual swin_norm rescale_every_n_layers
    activation_sparsity_scale swiglu_clamp_exp swiglu_clamp_shexp rope.scaling.alpha experts_per_group
    diffusion.shift_logits num_loops realtime_delay_tokens tokenizer.ggml.normalizer.lowercase
    tokenizer.ggml.normalizer.strip_accents
"""
_FACTORS = """
    logit_scale residual_scale embedding_scale attention.output_scale expert_weights_scale expert_group_scale
    expert_group_count expert_group_used_count expert_gating_func
"""
# With the values at which each changes nothing. llama.cpp takes zero as unset.
_REFUSED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_SWITCHES.split(), (0,)),
    **dict.fromkeys(_FACTORS.split(), (0, 1)),
    "attention.causal": (True,),
    "expert_weights_norm": (True,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    **dict.fromkeys(("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name", "adapter.lora.prompt_prefix"), ()),
    "adapter.alora.invocation_tokens": (),
}
_ROTATION = "prism.hadamard."  # whichever of these keys a file has, its weights are rotated
# Suggestions that stoker does not follow. The model is whole without them, so they are reported and not refused.
_ADVICE = """
    general.sampling.sequence general.sampling.xtc_* general.sampling.mirostat* general.sampling.penalty_last_n
"""


def treatment(key: str, architecture: Architecture) -> Treatment | None:
    if key in architecture.other_keys or any(key == setting.key for setting in architecture.settings):
        return "honoured"
    if key in architecture.refused_keys or key in _REFUSED or key.startswith(_ROTATION):
        return "refused"
    lists: dict[Treatment, str] = {"honoured": _HONOURED, "harmless": _HARMLESS, "advice": _ADVICE}
    return next((kind for kind, keys in lists.items() if any(_matches(key, each) for each in keys.split())), None)


def _matches(key: str, pattern: str) -> bool:
    """Compiling every pattern would slow each start."""
    return fnmatchcase(key, pattern) if "*" in pattern else key == pattern


def check_keys(metadata: Metadata, prefix: str, architecture: Architecture) -> tuple[str, ...]:
    """Refuses a key that asks for what stoker does not compute. Returns those to report as ignored."""
    ignored, neutral = [], {**_REFUSED, **architecture.refused_keys}
    for key, value in metadata.values.items():
        kind = treatment(name := key.removeprefix(f"{prefix}."), architecture)
        if kind == "refused" and value not in neutral.get(name, ()):
            raise metadata.file.error(f"sets {key}, which is not supported")
        if kind in (None, "advice"):
            ignored.append(key)
    return tuple(ignored)
