"""Parameters of other servers that would change the output, and so must not be ignored."""

from stoker.errors import RequestError
from stoker.server.bodies import Json

# Each with the values, beyond null, false and the empty ones, at which it changes nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # OpenAI
    "audio": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "modalities": (["text"],),
    "suffix": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM and SGLang
    "allowed_token_ids": (),
    "bad_words": (),
    "chat_template": (),
    "documents": (),
    "include_stop_str_in_output": (),
    "length_penalty": (1,),
    "logits_processors": (),
    "lora_path": (),
    "no_stop_trim": (),
    "prompt_embeds": (),
    "return_token_ids": (),
    "return_tokens_as_token_ids": (),
    "stop_regex": (),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (),
    # llama.cpp and transformers
    "dry_multiplier": (),
    "dynatemp_range": (),
    "lora": (),
    "max_new_tokens": (),
    "mirostat": (),
    "n_predict": (-1,),
    "n_probs": (),
    "no_repeat_ngram_size": (),
    "num_beams": (1,),
    "repeat_penalty": (1,),
    "tfs_z": (1,),
    "top_a": (),
    "top_n_sigma": (-1,),
    "typical_p": (1,),
    "xtc_probability": (),
}
_INSTEAD = {
    "chat_template": "--chat-template",
    "documents": "chat_template_kwargs",
    "function_call": "tool_choice",
    "functions": "tools",
    "max_new_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_probs": "logprobs",
    "repeat_penalty": "repetition_penalty",
}


def refuse_unsupported(body: Json, *also: str) -> None:
    """`also` names parameters that another route supports and this one does not."""
    for name in (*_NEUTRAL_VALUES, *also):
        if body.get(name) and body[name] not in _NEUTRAL_VALUES.get(name, ("none", "auto")):
            hint = f"; use {_INSTEAD[name]}" if name in _INSTEAD else ""
            raise RequestError(f"{name} is not supported{hint}", name, "unsupported_parameter")
