"""Where clients look for a model's context and abilities: llama.cpp's, vLLM's and LM Studio's routes."""

import stoker
from stoker.server.http.bodies import Json
from stoker.server.pool import Entry
from stoker.server.protocol import Call, Protocol, Route


def _props(call: Call) -> Json:
    entry, name = call.pool.find(call.params.get("model"))
    facts = entry.facts
    defaults = {
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
    } | facts.generation
    defaults["repeat_penalty"] = defaults.pop("repetition_penalty")
    return {
        "default_generation_settings": {"n_ctx": entry.context, "params": {"n_predict": -1, **defaults}},
        "total_slots": entry.config.sequences,
        "model_alias": name,
        "model_path": entry.config.model,
        "modalities": {"vision": entry.reads_images, "audio": False},
        "chat_template": facts.chat_template or "",
        "chat_template_caps": {"supports_tools": facts.takes_tools, "supports_tool_calls": facts.takes_tools},
        "bos_token": facts.special_tokens.get("bos_token", ""),
        "eos_token": facts.special_tokens.get("eos_token", ""),
        "build_info": f"stoker {stoker.__version__}",
        "is_sleeping": entry.model is None,
    }


async def _version(call: Call) -> Json:
    return {"version": stoker.__version__}


def _lm_studio_models(call: Call) -> Json:
    return {"models": [_lm_studio_card(entry, name) for entry in call.pool.described() for name in entry.names]}


def _lm_studio_card(entry: Entry, name: str) -> Json:
    facts = entry.facts
    publisher, _, short_name = name.rpartition("/")
    settings = {"context_length": entry.context, "eval_batch_size": entry.config.step_tokens}
    bits = round(8 * facts.weight_bytes / facts.parameters, 1)
    return {
        "type": "llm",
        "publisher": publisher.rpartition("/")[2],
        "key": name,
        "display_name": short_name,
        "architecture": facts.architecture,
        "quantization": {"name": facts.weight_format, "bits_per_weight": bits},
        "size_bytes": facts.weight_bytes,
        "params_string": facts.parameters_text,
        "loaded_instances": [{"id": name, "config": settings}] if entry.model else [],
        "max_context_length": entry.context,
        "format": "gguf" if facts.container == "gguf" else None,  # LM Studio knows only gguf and mlx
        "capabilities": {"vision": entry.reads_images, "trained_for_tool_use": facts.takes_tools},
        "description": None,
    }


PROTOCOL = Protocol(
    [
        Route("GET", "/props", _props),
        Route("GET", "/v1/props", _props),
        Route("GET", "/version", _version),
        Route("GET", "/api/v1/models", _lm_studio_models),
    ]
)
