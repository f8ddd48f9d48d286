"""Text to tokens and back."""

import codecs
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import tokenizers
from tokenizers import decoders

from stoker.checkpoint.files import model_error
from stoker.checkpoint.windows import WINDOW, token_runs, working
from stoker.errors import ModelError, RequestError

SPACE_MARK = "▁"
# Byte-level BPE writes a visible Latin-1 byte as itself, and the others, in order, from U+0100.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + rank: byte for rank, byte in enumerate(_INVISIBLE_BYTES)}
_BYTE_PIECE = re.compile("<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
__all__ = ["END_OF_TURN", "TOKEN_BREAK", "TextStream", "Tokenizer", "library_errors"]
# Within an added token's text, this makes it ordinary text. It has no token itself. Unicode keeps it for such uses.
TOKEN_BREAK = "\ufdd0\ufdd1"

# Many models end a turn with a token that their files do not list as an EOS.
END_OF_TURN = frozenset(
    (
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|return|>", "<|call|>"),
        *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>", "<|end_of_msg|>"),
        *("<turn|>", "<|tool_response>", "<|observation|>", "<|content_model_end_sampling|>", "[e~["),
    )
)
_MARKER_STARTS = ("<|", "<\N{FULLWIDTH VERTICAL LINE}")
_KNOWN_TOKENS = 1 << 15  # whose bytes are kept
_LONG_TEXT = 1000  # characters: about half a millisecond of holding the GIL


class TextStream:
    """Holds back a character's bytes until it is whole. Invalid bytes become U+FFFD."""

    def __init__(self, token_bytes: Callable[[int], bytes], *, strip_space: bool) -> None:
        self._token_bytes = token_bytes
        self._strip_space = strip_space
        self._held = b""

    def push(self, token_id: int) -> str:
        data = self._held + self._token_bytes(token_id)
        if self._strip_space and data:
            data = data.removeprefix(b" ")
            self._strip_space = False
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")


@dataclass(frozen=True)
class Spelling:
    """`space_prefix`: encoding puts a space before the text, which decoding must take off."""

    piece_bytes: Callable[[str], bytes]
    added_token_bytes: Callable[[str], bytes]
    space_prefix: bool


def spelling_of(backend: tokenizers.Tokenizer) -> Spelling:
    if backend.decoder is None:  # the library then joins tokens with spaces
        return Spelling(_word_bytes, _word_bytes, space_prefix=True)
    steps = _steps(json.loads(backend.decoder.__getstate__()))
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        return Spelling(_byte_level_bytes, str.encode, space_prefix=False)
    if kinds == {"WordPiece"}:
        return Spelling(partial(_wordpiece_bytes, steps[0]["prefix"]), _word_bytes, space_prefix=True)
    if kinds <= _SENTENCEPIECE_STEPS:
        return Spelling(_sentencepiece_bytes, _sentencepiece_bytes, any(map(_strips_space, steps)))
    raise ValueError(
        f"unsupported decoder {'+'.join(sorted(kinds))}; supported: byte-level, SentencePiece and WordPiece"
    )


def sentencepiece_decoder(*, space_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if space_prefix else steps)


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _steps(inner)]
    return [decoder]


def _strips_space(step: dict[str, Any]) -> bool:
    if step["type"] == "Metaspace":
        return bool(step["prepend_scheme"] != "never")
    return bool(step["type"] == "Strip" and step["start"])


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # a piece outside the byte alphabet stands for itself
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE_MARK, " ").encode()


def _wordpiece_bytes(prefix: str, piece: str) -> bytes:
    return piece.removeprefix(prefix).encode() if piece.startswith(prefix) else _word_bytes(piece)


def _word_bytes(piece: str) -> bytes:
    return b" " + piece.encode()


class Tokenizer:
    """Safe to share between threads. `unused_ids` only pad the vocabulary. `suppressed_ids` are not to be drawn."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        eos_ids: Iterable[int] = (),
        chat_template: str | None = None,
        tool_template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
        unused_ids: Iterable[int] = (),
        suppressed_ids: Iterable[int] = (),
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        if isinstance(model := backend.model, tokenizers.models.BPE):
            # Each thread keeps a cache of words for each tokenizer, even once that is gone. It saves 0.5 µs a token.
            model._resize_cache(0)
        self.backend, self.suppressed_ids = backend, frozenset(suppressed_ids)
        self._spelling = spelling_of(backend)
        added = backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = {token.content: token_id for token_id, token in added.items() if token.special}
        self._special_ids = frozenset(self.special_ids.values())
        # DeepSeek, for one, does not mark its role tokens as special.
        self.marker_tokens = frozenset(text for text in self.added_tokens if text.startswith(_MARKER_STARTS))
        self._known_bytes = {i: self._spelling.added_token_bytes(token.content) for i, token in added.items()}
        self._known_bytes.update(dict.fromkeys(unused_ids, b""))
        self.vocab_size: int = max(backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self.chat_template, self.tool_template = chat_template, tool_template
        self.special_tokens: Mapping[str, str] = dict(special_tokens or {})
        stop_ids: set[int | None] = {*eos_ids, *_end_of_turn_ids(self.added_tokens)}
        if "eos_token" in self.special_tokens:
            stop_ids.add(backend.token_to_id(self.special_tokens["eos_token"]))
        if "<|message|>" in self.added_tokens:  # Muse Glimmer's turn goes on after it, whatever its files say
            stop_ids.discard(self.added_tokens.get("<|eom|>"))
        self.stop_ids: frozenset[int] = frozenset(i for i in stop_ids if i is not None and 0 <= i < self.vocab_size)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) <= WINDOW:
            return self._encode_short([text], add_special_tokens)[0]
        before, after = self.frame if add_special_tokens else ([], [])
        ids, shared = list(before), dict[int, int]()
        for run in self.runs(text):
            ids += map(shared.setdefault, run, run)  # an object for each would take five times the memory
        ids += after
        return ids

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens, and on several threads."""
        encoded: list[list[int]] = []
        batch: list[str] = []
        size = 0
        for text in texts:
            apart = len(text) > WINDOW or TOKEN_BREAK in text
            if apart or size + len(text) > WINDOW:
                encoded += self._encode_short(batch, False)
                batch, size = [], 0
            if apart:
                encoded.append(self.encode(text, add_special_tokens=False))
            else:
                batch.append(text)
                size += len(text)
        return encoded + self._encode_short(batch, False)

    def runs(self, text: str) -> Iterator[list[int]]:
        """Its tokens a few at a time, without special ones, for a caller that need not keep them."""
        if len(text) <= WINDOW:
            return iter(self._encode_short([text], False))
        _require_unicode(text)
        backend, renumbered = self._unbreaking if TOKEN_BREAK in text else (self.backend, {})
        return (_renumber(run, renumbered) for run in token_runs(backend, text))

    def count(self, text: str) -> int:
        return sum(map(len, self.runs(text)))

    def _encode_short(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """Together they fit in a window."""
        for text in texts:
            _require_unicode(text)
        backend, renumbered = self._unbreaking if any(TOKEN_BREAK in text for text in texts) else (self.backend, {})
        if (size := sum(map(len, texts))) < _LONG_TEXT:
            encodings = [backend.encode(text, add_special_tokens=add_special_tokens) for text in texts]
            return [_renumber(each.ids, renumbered) for each in encodings]
        with working if size > WINDOW // 8 else nullcontext():  # only the batch calls release the GIL
            encodings = backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
            return [_renumber(each.ids, renumbered) for each in encodings]

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and after it."""
        sample = self.backend.encode("a")
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])

    @cached_property
    def _unbreaking(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A twin that shares the vocabulary, and drops each break once it has looked for the added tokens.

        With it, the real id of each added token that it numbers differently.
        """
        own, twin = self.backend, tokenizers.Tokenizer(self.backend.model)
        steps = [tokenizers.normalizers.Replace(TOKEN_BREAK, ""), *([] if own.normalizer is None else [own.normalizer])]
        twin.normalizer = tokenizers.normalizers.Sequence(steps)
        twin.pre_tokenizer, twin.post_processor = own.pre_tokenizer, own.post_processor
        added = dict(sorted(own.get_added_tokens_decoder().items()))
        twin.add_tokens(
            [
                tokenizers.AddedToken(
                    each.content,
                    single_word=each.single_word,
                    lstrip=each.lstrip,
                    rstrip=each.rstrip,
                    normalized=each.normalized and not (each.special or each.content in self.marker_tokens),
                )
                for each in added.values()
            ]
        )
        ids = ((twin.token_to_id(each.content), real) for real, each in added.items())
        return twin, {theirs: real for theirs, real in ids if theirs is not None and theirs != real}

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        stream = self.stream((), skip_special_tokens=skip_special_tokens)
        return "".join(map(stream.push, ids)) + stream.flush()

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for an id outside the vocabulary, since embedding tables are often padded."""
        if (known := self._known_bytes.get(token_id)) is not None:
            return known
        piece = self.backend.id_to_token(token_id) if 0 <= token_id < self.vocab_size else None
        spelt = self._spelling.piece_bytes(piece) if piece else b""
        if piece and len(self._known_bytes) < _KNOWN_TOKENS:
            self._known_bytes[token_id] = spelt
        return spelt

    def stream(self, prompt: Sequence[int], *, skip_special_tokens: bool, shown: Collection[int] = ()) -> TextStream:
        """The text that follows `prompt`: its first space is dropped only if the prompt has no text.

        Special tokens that are `shown` are never skipped.
        """

        def token_bytes(token_id: int) -> bytes:
            skipped = skip_special_tokens and token_id in self._special_ids and token_id not in shown
            return b"" if skipped else self.token_bytes(token_id)

        return TextStream(token_bytes, strip_space=self._spelling.space_prefix and not any(map(token_bytes, prompt)))


def _renumber(ids: list[int], changes: Mapping[int, int]) -> list[int]:
    return [changes.get(each, each) for each in ids] if changes else ids


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from None


def _end_of_turn_ids(added: Mapping[str, int]) -> list[int]:
    # In gpt-oss's format <|end|> closes a message, and the turn goes on.
    names = END_OF_TURN - {"<|end|>"} if "<|return|>" in added else END_OF_TURN
    if "<|observation|>" in added:  # GLM ends its turn by opening the next
        names |= {"<|user|>"}
    return [added[name] for name in names if name in added]


@contextmanager
def library_errors(source: object) -> Iterator[None]:
    """`tokenizers` reports bad input as a bare Exception, or as a Rust panic, which is not even that."""
    try:
        yield
    except (ModelError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise model_error(source, f"cannot build the tokenizer: {error}") from error
