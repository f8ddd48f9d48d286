"""One input file, answered into its output file."""

import logging
from collections.abc import Sequence
from contextlib import closing
from os.path import normpath
from pathlib import Path

from stoker.decisions.evaluation.bulk.inputs import read_inputs
from stoker.decisions.evaluation.bulk.outputs import AnswerLines, AnswerRows
from stoker.decisions.evaluation.bulk.table import SPREADSHEETS
from stoker.decisions.evaluation.decider import Asking
from stoker.errors import ConfigError
from stoker.system.journal import check_distinct
from stoker.system.progress import Progress, no_progress

logger = logging.getLogger("stoker")

_DECISIVE_FILES = ("*.safetensors", "*.gguf", "head.pt", "decisions.json")


def decide_file(
    asking: Asking,
    source: Path,
    output: Path,
    questions: Path | None = None,
    columns: Sequence[str] = (),
    progress: Progress = no_progress,
) -> None:
    """Every file is checked before a model is loaded. Answers that `output` already holds are not asked for again."""
    inputs = read_inputs(source, questions, columns, _answerer(asking))
    check_distinct(output, source, questions)
    suffix = output.suffix.lower()
    if suffix in (*SPREADSHEETS, ".json"):
        raise ConfigError(f"cannot write {output}: answers are written as .jsonl or .csv")
    as_rows = suffix == ".csv" or (questions is not None and suffix != ".jsonl")
    thinking = asking.overrides.get("thinking") in ("always", "auto")
    with closing(AnswerRows(output, inputs, thinking=thinking) if as_rows else AnswerLines(output, inputs)) as answers:
        pending = [each for each in inputs.items if each.key not in answers.done]
        if answers.done:
            logger.info("Resuming: %d of %d are already done", len(answers.done), len(inputs.items))
        if pending:
            with closing(asking.open()) as decider:
                replies = asking.replies(decider, source, [(each.line, each.body) for each in pending])
                with progress("Deciding", len(pending)) as advance:
                    for item, reply in zip(pending, replies, strict=True):
                        answers.add(item, reply.response)
                        advance(1)
    logger.info("The answers to all %d are in %s", len(inputs.items), output)


def _answerer(asking: Asking) -> list[object]:
    config = asking.config
    files = config.model, *config.adapters.values(), config.decisions, config.chat_template
    return [
        [normpath(config.model), config.revision, config.quant, config.dtype, config.kv_cache_dtype, config.lora],
        [asking.name, sorted(asking.overrides.items())],
        [_stamps(each) for each in files if each],
    ]


def _stamps(source: str) -> list[tuple[str, int, int]]:
    """Of local weights and calibration, so that a model which was tuned again inherits no answers."""
    path = Path(source).expanduser()
    files = sorted(each for pattern in _DECISIVE_FILES for each in path.glob(pattern)) if path.is_dir() else [path]
    return [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files if each.is_file()]
