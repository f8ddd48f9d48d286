"""One timed, streamed request to any OpenAI-compatible server."""

import asyncio
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx2

Endpoint = Literal["chat", "completions"]

_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")


class FailedRequestError(Exception):
    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(" ".join(cause.split())[:160])
        self.status = status


@dataclass
class Reply:
    """Times are seconds since it was sent. `arrivals` has one for each chunk that carried text."""

    arrivals: list[float] = field(default_factory=list)
    latency: float = 0.0
    usage: dict[str, Any] = field(default_factory=dict)
    finished: bool = False

    @property
    def tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.arrivals))


@dataclass
class Client:
    http: httpx2.AsyncClient
    model: str
    endpoint: Endpoint
    timeout: float
    ignore_eos: bool = True
    fields: Mapping[str, Any] = field(default_factory=dict)

    async def ask(self, prompt: str, max_tokens: int) -> Reply:
        try:
            async with asyncio.timeout(self.timeout):
                return await self._stream(prompt, max_tokens)
        except TimeoutError:
            raise FailedRequestError(f"no whole reply in {self.timeout:g} s") from None
        except httpx2.HTTPError as error:
            raise FailedRequestError(f"{type(error).__name__}: {error}") from None
        except (ValueError, TypeError, AttributeError):
            raise FailedRequestError("the stream is not in OpenAI's format") from None

    async def _stream(self, prompt: str, max_tokens: int) -> Reply:
        body: dict[str, Any] = {"model": self.model, "max_tokens": max_tokens, "temperature": 1.0, **self.fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"ignore_eos": True} if self.ignore_eos else {}
        chat = self.endpoint == "chat"
        body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        reply, began = Reply(), time.perf_counter()
        async with self.http.stream("POST", "chat/completions" if chat else "completions", json=body) as response:
            if response.status_code != 200:
                said = (await response.aread()).decode(errors="replace")
                raise FailedRequestError(f"HTTP {response.status_code}: {said}", response.status_code)
            async for event in httpx2.EventSource(response):
                if event.data and event.data != "[DONE]":
                    _take(reply, json.loads(event.data), time.perf_counter() - began)
        reply.latency = time.perf_counter() - began
        if not reply.finished:
            raise FailedRequestError("the stream ended with no finish_reason")
        reply.arrivals = reply.arrivals or [reply.latency]
        return reply


def _take(reply: Reply, chunk: dict[str, Any], now: float) -> None:
    if error := chunk.get("error"):
        raise FailedRequestError(f"an error in the stream: {error}")
    reply.usage = chunk.get("usage") or reply.usage
    for choice in chunk.get("choices") or ():
        delta = choice.get("delta") or {}
        if choice.get("text") or any(delta.get(name) for name in _TEXT_FIELDS):
            reply.arrivals.append(now)
        reply.finished |= bool(choice.get("finish_reason"))
