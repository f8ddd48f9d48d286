"""A loaded model, and the ways from text and conversations to its token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stoker.chat.conversation import Conversation
from stoker.chat.template import ChatTemplate, read_template
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config, ServerConfig
from stoker.engine.engine import Engine
from stoker.errors import RequestError
from stoker.loader import load_model

# Tokenising takes about a hundred times a text's size in memory, so a longer prompt is first judged by its start.
_SAMPLE_CHARACTERS = 2**20


@dataclass(frozen=True)
class Model:
    name: str
    engine: Engine
    tokenizer: Tokenizer
    template: ChatTemplate

    @classmethod
    def load(cls, config: Config, *, progress: bool = False) -> Self:
        override = read_template(Path(config.chat_template)) if config.chat_template else None
        loaded = load_model(config, progress=progress)
        template = ChatTemplate(override or loaded.tokenizer.chat_template, loaded.tokenizer.special_tokens)
        alias = config.served_model_name if isinstance(config, ServerConfig) else None
        return cls(alias or config.model, loaded.engine, loaded.tokenizer, template)

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        bos = self.tokenizer.special_tokens.get("bos_token")
        spells_out_bos = bool(bos and text.startswith(bos))
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens and not spells_out_bos)

    def text_prompt(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) > _SAMPLE_CHARACTERS:
            count, limit = len(self.tokenize(text[:_SAMPLE_CHARACTERS])), self.engine.max_model_len
            if count > 2 * limit:
                message = f"prompt is too long: {count} tokens > {limit}, in its first {_SAMPLE_CHARACTERS} characters"
                raise RequestError(message, "prompt", "context_length_exceeded")
        return self.tokenize(text, add_special_tokens=add_special_tokens)

    def chat_prompt(self, conversation: Conversation, *, add_special_tokens: bool = False) -> list[int]:
        """A template writes its own BOS, so by default none is added."""
        return self.text_prompt(self.template.render(conversation), add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        size = max(self.engine.vocab_size, self.tokenizer.vocab_size)
        for token_id in token_ids:
            if not 0 <= token_id < size:
                raise RequestError(f"token id {token_id} is outside the vocabulary of {size}", "tokens")
        return self.tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens)
