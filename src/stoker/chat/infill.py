"""Fill in the middle: the prompt for code between a prefix and a suffix, made with the model's own tokens."""

# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stoker.chat.quoting import Quoter
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.cache.prefix_tree import common_length


class Gap(NamedTuple):
    """`begun` is the start of the middle, if that is known. `files` are the names and texts of other code."""

    prefix: str
    suffix: str
    begun: str = ""
    files: Sequence[tuple[str, str]] = ()


class Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    suffix_first: bool = False


_MARKERS = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    Markers("<PRE>", "<SUF>", "<MID>"),
    Markers("[PREFIX]", "[SUFFIX]", None, suffix_first=True),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>")
_NEXT_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = ("▁<EOT>", "<EOT>", "<|EOT|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>")


def markers_of(tokenizer: Tokenizer) -> Markers | None:
    """None if the model cannot fill in the middle."""
    known = tokenizer.backend.token_to_id
    return next((each for each in _MARKERS if all(known(text) is not None for text in each[:3] if text)), None)


class Infiller:
    """Code is never read as special tokens, though it may spell them."""

    def __init__(self, tokenizer: Tokenizer, markers: Markers) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        own = (*filter(None, markers[:3]), *_REPOSITORY, *_NEXT_FILE, *_ENDS)
        self.stop_ids = self._ids(own)  # a model goes on to another file, or another gap
        self._quoter = Quoter({*tokenizer.special_ids, *tokenizer.marker_tokens, *own}, ())

    def prompt(self, gap: Gap, *, add_special_tokens: bool = True) -> tuple[list[int], list[int]]:
        """Its tokens, and the places where the prompt for the next keystroke may part from them."""
        markers, prefix = self._markers, self._encode(gap.prefix)
        suffix = self._ids([markers.suffix]) + self._continuation(gap.suffix)
        tokens = (self._tokenizer.frame[0] if add_special_tokens else []) + self._files(gap.files)
        tokens += (suffix if markers.suffix_first else []) + self._ids([markers.prefix])
        line = len(tokens) + common_length(prefix, self._encode(gap.prefix[: gap.prefix.rfind("\n") + 1]))
        tokens += prefix + ([] if markers.suffix_first else suffix) + self._ids([markers.middle or ""])
        whole = tokens + self._continuation(gap.begun)
        return whole, sorted(mark for mark in {line, len(tokens)} if mark < len(whole) - 1)

    def _files(self, files: Sequence[tuple[str, str]]) -> list[int]:
        if not files:
            return []
        repository, parting = self._ids(_REPOSITORY)[:1], self._ids(_NEXT_FILE)[:1]
        if not parting:
            return self._encode("".join(f"{text}\n\n" for _, text in files))
        tokens = repository and repository + self._encode("project\n")
        for name, text in (*files, ("filename", "")):
            tokens += parting + self._encode(f"{name}\n{text}")
        return tokens

    def _ids(self, texts: Iterable[str]) -> list[int]:
        return [token for text in texts if (token := self._tokenizer.backend.token_to_id(text)) is not None]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(self._quoter.text(text), add_special_tokens=False)

    def _continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        anchor = self._encode("\n")
        if anchor and self._tokenizer.token_bytes(anchor[0]) == b" ":
            tokens = self._encode("\n" + text)
            if tokens[: len(anchor)] == anchor:
                return tokens[len(anchor) :]
        return self._encode(text)
