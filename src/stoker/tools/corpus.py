"""A text file as chunks of tokens, and a model run over them with no engine."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from stoker.backends.pipeline import LogitsRunner
from stoker.backends.runner import Chunk
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.weight import Floats
from stoker.errors import ConfigError
from stoker.system.textfile import read_text

_PREFIX_CHARACTERS_A_TOKEN = 16


def read_chunks(path: Path, tokenizer: Tokenizer, context: int, most: int | None) -> list[list[int]]:
    """As llama-perplexity cuts them: whole chunks only, each starting with BOS if the model's prompts do."""
    text = read_text(path).removesuffix("\n")
    tokens: list[int] = []
    if most and len(text) > (enough := (most + 1) * context * _PREFIX_CHARACTERS_A_TOKEN):
        tokens = tokenizer.encode(text[:enough], add_special_tokens=True)
    if not most or len(tokens) < (most + 1) * context:
        tokens = tokenizer.encode(text, add_special_tokens=True)
    if len(tokens) < context:
        raise ConfigError(f"{path} has {len(tokens)} tokens, and one chunk needs {context}")
    starts = range(0, len(tokens) - context + 1, context)[:most]
    plain, marked = (tokenizer.encode("a", add_special_tokens=marks)[:1] for marks in (False, True))
    bos = [] if marked == plain else marked
    return [bos + tokens[start + len(bos) : start + context] for start in starts]


def chunk_logits(runner: LogitsRunner, tokens: Sequence[int], wanted: range, step: int) -> Iterator[Floats]:
    """Runs `tokens` from an empty cache, `step` at a time. Yields each wanted row, which the next may overwrite."""
    tables = [list(range(runner.layout.pages(len(tokens))))] * len(runner.layout.reaches)
    for start in range(0, len(tokens), step):
        chunk = Chunk(tokens[start : start + step], start, tables, state=0)
        rows = [row for row in range(len(chunk.tokens)) if start + row in wanted]
        for block in runner.logits([chunk], rows):
            yield from block
