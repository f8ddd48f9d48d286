"""OpenAI's completions and embeddings. Nothing here knows HTTP, so batches run the same code."""

from collections.abc import Callable

from stoker.llm.model import Model
from stoker.server.exchange import Exchange
from stoker.server.http.bodies import Json
from stoker.server.protocols.openai import chat, completions, embeddings

ROUTES: dict[str, Callable[[Model, Json], Exchange]] = {
    "/v1/chat/completions": chat.prepare,
    "/v1/completions": completions.prepare,
    "/v1/embeddings": embeddings.prepare,
}
