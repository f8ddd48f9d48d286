"""The routes that list, describe and unload models."""

import hashlib
import json

from stoker.checkpoint.preset import Preset
from stoker.errors import RequestError
from stoker.server.http.bodies import Json
from stoker.server.pool import Entry
from stoker.server.protocol import Call, Route
from stoker.server.protocols.ollama.fields import WIRE_NAMES, keep_alive, model_name
from stoker.server.protocols.ollama.replies import Wording, finished, timestamp

_NEVER = 7_258_118_400  # the year 2200


def listed(call: Call) -> Json:
    return {"models": [card_of(entry, name) for entry in call.pool.described() for name in entry.names]}


def loaded(call: Call) -> Json:
    entries = call.pool.described(loaded=True)
    return {"models": [_process(entry, name) for entry in entries for name in entry.names]}


def shown(call: Call) -> Json:
    return details_of(*call.pool.find(model_name(call.body)))


def details_of(entry: Entry, name: str) -> Json:
    facts, card = entry.facts, card_of(entry, name)
    preset, recipe = facts.preset or Preset(), entry.listed and entry.listed.recipe
    defaults = _parameters({**preset.params, **facts.generation})
    stops = (f"stop {json.dumps(stop, ensure_ascii=False)}" for stop in preset.stops)
    return {
        **{key: card[key] for key in ("modified_at", "details", "capabilities")},
        **({"system": preset.system} if preset.system else {}),
        **({"license": "\n".join(recipe.license)} if recipe and recipe.license else {}),
        "modelfile": _modelfile(entry.name if entry.listed else entry.config.model, preset),
        "parameters": "\n".join([f"num_ctx {entry.context}", *defaults, *stops]),
        "template": facts.chat_template or "",
        "model_info": {
            "general.architecture": facts.architecture,
            "general.basename": name.rpartition("/")[2],
            "general.parameter_count": facts.parameters,
            f"{facts.architecture}.context_length": entry.context,
        },
    }


def _parameters(params: Json) -> list[str]:
    return [f"{WIRE_NAMES.get(key, key).removeprefix('options.')} {value}" for key, value in params.items()]


def _modelfile(source: str, preset: Preset) -> str:
    """For the user to edit. A Modelfile has no escapes, so texts that it cannot quote are left to come with FROM."""
    lines = [f"FROM {source}", *(f"PARAMETER {each}" for each in _parameters(dict(preset.params)))]
    for command, texts in (("PARAMETER stop", preset.stops), ("SYSTEM", [preset.system])):
        if all(text and '"""' not in f'{text}""' for text in texts):
            lines += (f'{command} """{text}"""' for text in texts)
    return "\n".join(lines) + "\n"


def unloading(content: str, wording: Wording, body: Json) -> Route | None:
    """A request with no `content` and a `keep_alive` of zero asks for that, as `ollama stop` does."""
    if body.get(content) or keep_alive(body) != 0:
        return None

    async def unload(call: Call) -> Json:
        if not (asked := model_name(call.body)):
            raise RequestError("model is required", "model")
        entry, name = call.pool.find(asked, aliases=False)
        await call.pool.unload(entry)
        return finished(name, wording(), "unload")

    return Route("POST", "", unload, "control")


def card_of(entry: Entry, name: str) -> Json:
    facts = entry.facts
    # A model with no format for tools is told of them in its system prompt.
    abilities = {"completion": True, "tools": bool(facts.chat_template), "thinking": facts.reasons}
    abilities |= {"vision": entry.reads_images, "insert": facts.infills}
    if not facts.generates:
        abilities = {"embedding": not facts.classifies}
    listed = entry.listed
    modified = (listed and listed.modified) or facts.modified
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(modified),
        "size": facts.weight_bytes,
        "digest": hashlib.sha256(repr((name, entry.config.model, modified)).encode()).hexdigest(),
        "details": {
            "parent_model": "" if name == entry.name else entry.name,
            "format": facts.container,
            "family": facts.architecture,
            "families": [facts.architecture],
            "parameter_size": facts.parameters_text,
            "quantization_level": facts.weight_format,
        },
        "capabilities": [ability for ability, has in abilities.items() if has],
        "store": listed and listed.store,
        "removable": bool(listed and listed.removable and name == entry.name),
        "fits": not entry.misfit,
    }


def _process(entry: Entry, name: str) -> Json:
    return card_of(entry, name) | {"expires_at": timestamp(min(entry.expires, _NEVER)), "context_length": entry.context}
