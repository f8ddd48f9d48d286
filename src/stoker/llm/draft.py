"""From `--draft` to a speculator."""

from collections.abc import Callable
from typing import NamedTuple

from stoker.backends.runners import build_runner
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.config import Config
from stoker.config.schema import human
from stoker.engine.cache.blocks import Cache, CacheBudget
from stoker.engine.speculation.draft_model import DraftModel
from stoker.engine.speculation.lookup import Lookup
from stoker.engine.speculation.speculator import Speculator
from stoker.errors import ConfigError, ModelError
from stoker.graph.program import Program
from stoker.llm.bundle import open_program
from stoker.planning.plan import Placement
from stoker.system.progress import Progress

_STEP_TOKENS = 256  # streams wait while the draft model catches up with a prompt
_SHARED = ("hf_token", "offline", "quant", "threads", "device", "backend", "dtype", "kv_cache_dtype")


class Draft(NamedTuple):
    config: Config
    program: Program


def draft_config(config: Config) -> Config | None:
    """A draft model computes as the main one does, but whole and on one device."""
    if not config.draft or config.draft == "ngram":
        return None
    return Config(model=config.draft, **{name: getattr(config, name) for name in _SHARED})


def open_draft(config: Config, tokenizer: Callable[[], Tokenizer]) -> Draft | None:
    """Reads no weights. `tokenizer` gives the main model's."""
    if not (own := draft_config(config)):
        return None
    try:
        checkpoint, program = open_program(own)
    except ModelError as error:
        raise ModelError(f"--draft takes `ngram` or a model: {error}") from None
    if difference := _first_difference(checkpoint.load_tokenizer(), tokenizer()):
        raise ConfigError(f"the draft model {config.draft} has another vocabulary than {config.model}: {difference}")
    return Draft(own, program)


def load_speculator(
    config: Config, draft: Draft | None, placement: Placement | None, progress: Progress
) -> Speculator | None:
    if not draft:
        return Speculator([Lookup()], config.draft_tokens) if config.draft else None
    assert placement
    runner, memory = build_runner(draft.config, draft.program, placement, progress), placement.memory
    cache, context = Cache(runner.layout, runner, CacheBudget.of(memory)), min(memory.context, draft.program.context)
    model = DraftModel(runner, cache, context, min(_STEP_TOKENS, placement.step_tokens))
    return Speculator([Lookup(), model], config.draft_tokens)


def describe_draft(config: Config, draft: Draft | None, context: int) -> str:
    text = f"up to {config.draft_tokens} tokens, by n-gram lookup"
    if draft:
        text += f" or from {config.draft} ({human(draft.program.weight_bytes().total())})"
        if draft.program.context < context:
            text += f", which guesses only within its own context of {draft.program.context}"
    return text


def _first_difference(draft: Tokenizer, main: Tokenizer) -> str | None:
    """Added tokens may differ, as they do within a family. A wrong guess costs only time."""
    added = {*draft.backend.get_added_tokens_decoder(), *main.backend.get_added_tokens_decoder()}
    for token in range(max(draft.vocab_size, main.vocab_size)):
        if token not in added and (ours := draft.token_bytes(token)) != (theirs := main.token_bytes(token)):
            return f"its token {token} is {ours.decode(errors='replace')!r}, not {theirs.decode(errors='replace')!r}"
    return None
