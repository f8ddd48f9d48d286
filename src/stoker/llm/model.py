"""A loaded model: its engine, and each name that it answers to."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from stoker.chat.prompter import Prompter
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.identity import Identity
from stoker.engine.interface import AnyEngine
from stoker.engine.request import Event, Request
from stoker.llm.decision_heads import DecisionHead
from stoker.models.heads import Heads


class Variant(NamedTuple):
    """What differs between a model and each of its adapters."""

    adapter: int
    template: ChatTemplate
    decisions: DecisionHead


@dataclass(frozen=True, kw_only=True)
class Model(Prompter):
    """`variants` has each name that `--lora` gives, and `reward` ranks the replies of `best_of`."""

    decisions: DecisionHead = field(default_factory=DecisionHead)
    heads: Heads = field(default_factory=Heads)
    variants: Mapping[str, Variant] = field(default_factory=dict)
    reward: "Model | None" = None
    identity: Identity | None = None
    lease: ExitStack = field(default_factory=ExitStack)  # keeps its files from being removed

    @property
    def engines(self) -> list[AnyEngine]:
        return [self.engine, *(self.reward.engines if self.reward else ())]

    @property
    def names(self) -> list[str]:
        return [self.name, *self.variants]

    def named(self, name: str) -> Self:
        """The model that answers to one of `names`."""
        return self if name == self.name else replace(self, name=name, variants={}, **self.variants[name]._asdict())

    def salted(self, cache_salt: str) -> Self:
        """The same model, sharing cached prompts and images only with those who give the same text."""
        salt = hashlib.sha256(cache_salt.encode()).digest()
        reward = self.reward and self.reward.salted(cache_salt)
        return replace(self, engine=_TenantEngine(self.engine, salt), reward=reward, salt=salt)

    def close(self) -> None:
        self.engine.close()
        if self.vision:
            self.vision.unload()
        if self.reward:
            self.reward.close()
        self.lease.close()


class _TenantEngine:
    """Salts whatever is submitted, so that no kind of job can leave that out."""

    def __init__(self, engine: AnyEngine, salt: bytes) -> None:
        self._engine, self._salt = engine, salt

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def submit(self, request: Request, sink: Callable[[Event], None]) -> None:
        self._engine.submit(replace(request, salt=self._salt), sink)
