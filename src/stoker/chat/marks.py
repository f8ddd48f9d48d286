"""Where later prompts will part from a chat's prompt: a recurrent model can resume only from state saved there.

Templates rewrite history, so a boundary is found by rendering a likely successor and seeing where the two differ.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from stoker.chat.conversation import Conversation, Message
from stoker.chat.template import ChatTemplate
from stoker.engine.cache.prefix_tree import common_length
from stoker.errors import RequestError

Tokenize = Callable[[str], list[int]]

# Text that is cut this many characters before a point has its usual tokens again by that point.
_LEAD = 256


def find_marks(
    template: ChatTemplate,
    conversation: Conversation,
    text: str,
    tokens: Sequence[int],
    tokenize: Tokenize,
    spell_images: Callable[[str], str] = str,
) -> list[int]:
    """At most three positions in `tokens`, which `tokenize` made of `text`, the rendered conversation."""
    marks = set()
    for messages in _successors(conversation.messages):
        try:
            other = spell_images(template.render(replace(conversation, messages=messages, ending="new_turn")))
        except RequestError:
            continue  # so no client can send it either
        marks.add(_shared_tokens(text, tokens, other, tokenize))
    # The engine saves the state before a prompt's last token in any case.
    return sorted(mark for mark in marks if 0 < mark < len(tokens) - 1)


def _successors(messages: tuple[Message, ...]) -> Iterator[tuple[Message, ...]]:
    """A new chat under the same system prompt, another question in place of the last, and the next turn."""
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    for index in {*questions[:1], *questions[-1:]} - {0}:
        yield *messages[:index], Message("user", _word_unlike(messages[index].content))
    reply = () if messages[-1].role == "assistant" else (Message("assistant", "A"),)
    yield *messages, *reply, Message("user", "A")


def _word_unlike(content: str) -> str:
    """A common word, since those take a space before them into their token, as real text will."""
    return "I" if content.lstrip().startswith("A") else "A"


def _shared_tokens(text: str, tokens: Sequence[int], other: str, tokenize: Tokenize) -> int:
    """Tokenises only what lies before the difference, or only what follows it, whichever is shorter."""
    same = bisect_left(range(len(text)), True, key=lambda last: not other.startswith(text[: last + 1]))
    if same < len(text) / 2:
        return common_length(tokens, tokenize(other[: same + _LEAD]))
    start = max(0, same - _LEAD)
    tail = tokenize(text[start:])
    return len(tokens) - len(tail) + common_length(tail, tokenize(other[start : same + _LEAD]))
