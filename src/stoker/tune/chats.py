"""Conversations as terms of the loss: each assistant turn, after the very prompt that serving would build for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.chat.conversation import Conversation
from stoker.chat.reading import read_conversation
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.cache.prefix_tree import common_length
from stoker.errors import RequestError
from stoker.tune.terms import Encoded, Text, Tokens

_LONGEST_OPENING = 4  # tokens, such as <think>, that end a prompt but are not in a finished turn


@dataclass(frozen=True)
class Chat:
    """`turns` index the messages that are learnt."""

    line: int
    conversation: Conversation
    turns: tuple[int, ...]


def read_chat(line: int, record: Mapping[str, Any]) -> Chat:
    conversation = read_conversation(record.get("messages"), tools=record.get("tools"))
    weights = [each.get("weight", 1) for each in record["messages"]]
    if any(weight not in (0, 1) for weight in weights):
        raise RequestError("a message's weight must be 0 or 1")
    turns = tuple(i for i, each in enumerate(conversation.messages) if i and each.role == "assistant" and weights[i])
    if not turns:
        raise RequestError("there is no assistant's reply to learn from")
    return Chat(line, conversation, turns)


def chat_overlap(seen: Sequence[Chat], others: Sequence[Chat]) -> list[int]:
    def prompt(chat: Chat) -> tuple[tuple[str, str], ...]:
        return tuple((each.role, each.content) for each in chat.conversation.messages[: chat.turns[-1]])

    known = set(map(prompt, seen))
    return [each.line for each in others if prompt(each) in known]


@dataclass(frozen=True)
class ChatEncoder:
    tokenizer: Tokenizer
    template: ChatTemplate

    def __call__(self, chat: Chat, random: np.random.Generator) -> Encoded:
        """Turns are one sequence, unless the template rewrites history, as by dropping earlier reasoning."""
        terms: list[Text] = []
        for index in chat.turns:
            tokens, start = self._turn(chat.conversation, index)
            positions = list(range(start - 1, len(tokens) - 1))
            if terms and tokens[: len(terms[-1].tokens)] == terms[-1].tokens:
                positions[:0] = terms.pop().positions
            terms.append(Text("reply", tokens, positions, 1.0))
        return Encoded(chat.line, terms, sum(len(term.positions) for term in terms))

    def _turn(self, conversation: Conversation, index: int) -> tuple[Tokens, int]:
        """The tokens up to the end of this turn, and where the model's own begin."""
        messages = conversation.messages
        conversation = replace(conversation, thinking=True if messages[index].reasoning else None)
        prompt_text = self.template.render(replace(conversation, messages=messages[:index]))
        text = self.template.render(replace(conversation, messages=messages[: index + 1], ending="closed"))
        prompt, tokens = self._encode(prompt_text), self._encode(text)
        start = common_length(prompt, tokens)
        if start < len(prompt) and text.startswith(prompt_text):  # a token would span the boundary
            start, tokens = len(prompt), prompt + self._encode(text[len(prompt_text) :])
        if not max(1, len(prompt) - _LONGEST_OPENING) <= start < len(tokens):
            raise RequestError(f"the chat template does not put messages[{index}] after the prompt for it")
        stops = [place for place in range(start, len(tokens)) if tokens[place] in self.tokenizer.stop_ids]
        return tuple(tokens[: stops[0] + 1] if stops else tokens), start

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)
