"""What is done with each key of config.json: it is honoured, known to be harmless, or refused. Any other is reported.

In the list of harmless keys, `*` stands for any text.
"""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from stoker.errors import ModelError
from stoker.models.family import Family

_EVERY_MODEL = """
    model_type architectures quantization_config vocab_size max_position_embeddings tie_word_embeddings eos_token_id
    pad_token_id id2label num_labels problem_type
"""
_DECODER = """
    hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim hidden_act
    rms_norm_eps attention_bias mlp_bias rope_theta rope_scaling rope_parameters partial_rotary_factor
    rope_frequency_divisors
"""
_WRAPPER = """
    text_config vision_config audio_config scale_factor image_token_id vision_start_token_id vision_end_token_id
"""
_ROPE = """
    type rope_type rope_theta partial_rotary_factor factor max_position_embeddings original_max_position_embeddings
    low_freq_factor high_freq_factor beta_fast beta_slow truncate attention_factor mscale mscale_all_dim
    llama_4_scaling_beta mrope_section mrope_interleaved long_factor short_factor
"""

_BOOKKEEPING = """
    _* *_version transformers.js_config dtype *_dtype use_bfloat16 torchscript tf_legacy_loss return_dict*
    is_decoder output_attentions output_hidden_states output_router_logits output_scores output_past
    use_cache cache_implementation chunk_size_feed_forward label2id finetuning_task task_specific_params
    tokenizer_class prefix model_name is_llama_config unsloth_* *_token_id *_token_ids *_token_index
"""
_TRAINING = """
    *dropout* initializer_* gradient_checkpointing pretraining_tp router_aux_loss_coef router_jitter_noise
    neftune_noise_alpha *_pdrop aux_loss_alpha seq_aux *_init_scale *_xavier_init rescale_prenorm_residual
    time_step_min time_step_max time_step_floor init_method
"""
# The tensors say the same, and every one is checked.
_TENSORS = """
    sinusoidal_pos_embds tie_weights_ tie_encoder_decoder pruned_heads cross_attention_hidden_size pooler_*
    directionality mtp_* rope_interleaved experts_per_token initial_context_length qk_layer_norms attn_output_gate
    qkv_bias use_qk_norm shared_expert_intermediate_size num_mtp_* num_nextn_predict_layers mtp use_mtp
"""
# For towers that are not run, or that their own section and the processor describe.
_IMAGES = """
    mm_tokens_per_image *projector_* spatial_merge_size vision_feature_layer
    perceiver_config pixel_shuffle_factor use_resampler use_mrope language_model_only downsample_factor out_hidden_size
    vision_soft_tokens_per_image do_image_splitting encoder_patch_size m??_image_tokens m??_tiles max_num_patches
    max_pixels_tolerance tile_size use_image_special_tokens use_thumbnail
"""
# Older releases of transformers saved these in every config. It takes them from generation_config.json.
_GENERATION = """
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p
    typical_p repetition_penalty length_penalty *no_repeat_ngram_size bad_words_ids num_return_sequences
    remove_invalid_values exponential_decay_length_penalty *suppress_tokens
"""
# They choose between a cross-encoder's logit and its sigmoid, and a reply has both.
_SCORES = " sbert_ce_default_activation_function sentence_transformers"
_HARMLESS = (_BOOKKEEPING + _TRAINING + _TENSORS + _IMAGES + _GENERATION + _SCORES).split()

_SWITCHES = """
    final_logit_softcapping attn_logit_softcapping clip_qkv is_encoder_decoder add_cross_attention
"""


def refuse_unsupported(config: Mapping[str, Any], family: Family) -> None:
    for key, neutral in _refused(family).items():
        if config.get(key) not in (None, neutral):
            value = " to false" if config[key] is False else ""
            raise ModelError(f"the config sets {key}{value}, which is not supported")


def unknown_keys(config: Mapping[str, Any], family: Family) -> Iterator[str]:
    """Of a text model's config or its wrapper's. A key that is null sets nothing."""
    known = {*_EVERY_MODEL.split(), *_WRAPPER.split(), *family.defaults, *family.keys, *_refused(family)}
    known |= {*family.aliases, *family.fixed}
    known |= set(_DECODER.split() if family.causal else ())
    for key, value in config.items():
        if value is not None and key not in known and not any(fnmatchcase(key, each) for each in _HARMLESS):
            yield key
        elif key in ("rope_scaling", "rope_parameters") and isinstance(value, Mapping):
            yield from (f"{key}.{name}" for name in _rope_keys(value) if name not in _ROPE.split())


def _refused(family: Family) -> dict[str, bool]:
    """With the value at which each changes nothing."""
    switches = dict.fromkeys(_SWITCHES.split(), False)
    if family.causal:
        switches |= {"is_causal": True, "use_bidirectional_attention": False}
        return {key: value for key, value in switches.items() if key not in (*family.keys, *family.defaults)}
    return switches | {"is_causal": False, "is_decoder": False, "use_bidirectional_attention": True}


def _rope_keys(section: Mapping[str, Any]) -> Iterable[str]:
    """There may be a section for each type of layer."""
    return [name for key, value in section.items() for name in (value if isinstance(value, Mapping) else [key])]
