"""A model's reasoning markers, as bytes and tokens."""

from collections.abc import Sequence

from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.grammar.masks import Mask, only
from stoker.engine.request import Reasoning
from stoker.errors import RequestError


class Markers:
    def __init__(self, reasoning: Reasoning, tokenizer: Tokenizer, vocab_size: int) -> None:
        def spell(text: str) -> list[int]:
            tokens = tokenizer.encode(text, add_special_tokens=False)
            if max(tokens, default=0) >= vocab_size or text.encode() not in b"".join(map(self.token_bytes, tokens)):
                raise RequestError(f"this model cannot write the reasoning marker {text!r}", "reasoning")
            return tokens

        self.token_bytes, self.vocab_size, self.inside = tokenizer.token_bytes, vocab_size, reasoning.inside
        self.start, self.end = reasoning.start.strip().encode(), reasoning.end.strip().encode()
        self.closing, self.answer = spell(reasoning.end), spell(reasoning.answer)
        opening = spell(reasoning.start)
        # The token that goes on opening the reasoning, for each start of a reply that is on the way there.
        self.opening = {b"".join(map(self.token_bytes, opening[:at])): token for at, token in enumerate(opening)}
        newlines = (token for text in ("\n", "\n\n") for token in tokenizer.encode(text, add_special_tokens=False))
        self.newlines = frozenset(token for token in newlines if self.token_bytes(token) in (b"\n", b"\n\n"))
        self.free: dict[bytes, Mask] = {}

    def prepare_masks(self, texts: Sequence[bytes], endings: Sequence[int]) -> None:
        """What reasoning may not do before a constrained answer: end the reply, or run on past the closing marker.

        `free` gets a mask for each start of that marker.
        """
        last = self.end[-1:]
        suspects = [token for token in range(self.vocab_size) if last in texts[token][:-1]]
        ending = [token for token in endings if token not in self.closing]
        free = {}
        for held in (self.end[:length] for length in range(len(self.end))):
            overrunning = [token for token in suspects if (held + texts[token]).partition(self.end)[2].strip()]
            free[held] = ~only(ending + overrunning, self.vocab_size)
        self.free = free
