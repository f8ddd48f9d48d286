"""OpenAI's chat and text completions. Nothing here knows HTTP, so batches run the same code."""

from collections.abc import Callable

from stoker.runtime.model import Model
from stoker.server.bodies import Json
from stoker.server.exchange import Exchange
from stoker.server.openai import chat, completions

ROUTES: dict[str, Callable[[Model, Json], Exchange]] = {
    "/v1/chat/completions": chat.prepare,
    "/v1/completions": completions.prepare,
}


def model_cards(model: Model, created: int) -> dict[str, Json]:
    """By name. As in vLLM, an adapter's card names its `parent`."""
    common = {"object": "model", "created": created, "owned_by": "stoker", "max_model_len": model.engine.max_model_len}
    adapters = {name: {"id": name, **common, "parent": model.name} for name in model.variants}
    return {model.name: {"id": model.name, **common}, **adapters}
