"""A tokenizer as llguidance wants it. It is given our own bytes for each token, so a grammar binds the text we show."""

from copy import copy

import llguidance

from stoker.checkpoint.tokenizer import Tokenizer


class Vocabulary:
    """`size` is the width of the logits. Special tokens, and those with no text, match no text in a grammar."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder()
        self.endings = sorted(token for token in tokenizer.stop_ids if token < size)
        self._special = {token for token, about in added.items() if about.special and token < size} | {*self.endings}
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self._by_byte = {
            text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1 and token not in self._special
        }
        # llguidance needs an EOS. For a model with none, this one lies past the logits, and is never drawn.
        self.tokens += [] if self.endings else [b"<eos>"]
        self.special_token_ids = sorted(self._special) + ([] if self.endings else [size])
        self.eos_token_id, self.bos_token_id = (self.endings or [size])[0], None
        # The collector cannot see a cycle through llguidance, so that gets a copy which does not refer back to it.
        wrapper = llguidance.TokenizerWrapper(copy(self))
        self.trie = llguidance.LLTokenizer(wrapper, eos_token=self.endings or [size])

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of text that a grammar forces: exactly those bytes, and as the model would write them."""
        text = data.decode(errors="replace")
        # A tokenizer that puts a space before a text puts it before the newline instead.
        for lead in ("", "\n"):
            tokens = self._tokenizer.backend.encode(lead + text, add_special_tokens=False).ids
            if lead:
                tokens = tokens[len(self._tokenizer.backend.encode(lead, add_special_tokens=False)) :]
            if self._special.isdisjoint(tokens) and b"".join(map(self._tokenizer.token_bytes, tokens)) == data:
                return list(tokens)
        return [self._by_byte[byte] for byte in data if byte in self._by_byte]
