"""How a model's preset fills in what a request leaves unsaid."""

from dataclasses import replace
from typing import Any

from stoker.chat.conversation import Conversation, Message
from stoker.checkpoint.preset import Preset
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.request import SamplingParams


def with_opening(conversation: Conversation, preset: Preset | None) -> Conversation:
    """A conversation that starts with a system message keeps its own."""
    if preset is None:
        return conversation
    given = conversation.messages
    count = next((index for index, message in enumerate(given) if message.role != "system"), len(given))
    system = given[:count] or ((Message("system", preset.system),) if preset.system else ())
    return replace(conversation, messages=(*system, *(Message(*each) for each in preset.messages), *given[count:]))


def with_defaults(params: SamplingParams, preset: Preset | None, tokenizer: Tokenizer) -> SamplingParams:
    """A request's own stops replace the preset's, as in Ollama."""
    if preset is None:
        return params
    filled: dict[str, Any] = {name: value for name, value in preset.params.items() if getattr(params, name) is None}
    if params.stop in ((), []) and params.stop_token_ids in ((), []) and not params.ignore_eos:
        special = tokenizer.special_ids  # these leave no text to be matched
        filled["stop"] = tuple(stop for stop in preset.stops if stop not in special)
        filled["stop_token_ids"] = sorted(
            {special[stop] for stop in preset.stops if stop in special} - tokenizer.stop_ids
        )
    return replace(params, **filled)
