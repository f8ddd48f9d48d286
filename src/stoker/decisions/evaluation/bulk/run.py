"""`stoker decide`, from its files to the answers."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import tee
from os.path import normpath
from pathlib import Path

from stoker.checkpoint.identity import find_identity
from stoker.decisions.evaluation.bulk.inputs import Inputs, Item
from stoker.decisions.evaluation.bulk.outputs import AnswerLines, AnswerRows, Answers
from stoker.decisions.evaluation.decider import Asking
from stoker.decisions.labelled_table import Columns
from stoker.decisions.tables import SPREADSHEETS, composed
from stoker.errors import ConfigError
from stoker.system.journal import check_distinct
from stoker.system.progress import Progress, no_progress, tracked
from stoker.system.textfile import Json

logger = logging.getLogger("stoker")
_DECISIVE_FILES = ("*.safetensors", "*.gguf", "head.pt", "decisions.json")


def decide_file(asking: Asking, source: Path, output: Path, columns: Columns, progress: Progress = no_progress) -> None:
    """Every file is checked before a model is loaded. Answers that `output` already holds are not asked for again."""
    with closing(Inputs(source, columns, lambda: asking.card.questions, progress)) as inputs:
        check_distinct(output, source, columns.questions)
        suffix, total = output.suffix.lower(), inputs.count()
        if suffix in (*SPREADSHEETS, ".xlsm", ".json") and suffix != ".xlsx":
            raise ConfigError(f"cannot write {output}: answers are written as .jsonl, .csv or .xlsx")
        if suffix in (".csv", ".xlsx") and not inputs.questions:
            raise ConfigError(f"cannot write {output}: only a CSV or xlsx file is answered as a table")
        answerers = _answerers(asking)
        for item in tracked(inputs.pending(), "Indexing", total, progress):
            inputs.name(item, answerers)
        with closing(_open_answers(asking, output, inputs, progress)) as answers:
            if done := inputs.count("done"):
                logger.info("Resuming: %d of %d are already done", done, total)
            if done < total:
                _answer(asking, source, inputs, answers, progress)
            answers.finish()
        if blank := inputs.count("blank"):
            logger.warning("%d of the %d rows have no text, and are kept without an answer", blank, total)
    logger.info("The answers to all %d are in %s", total - blank, output)


def _open_answers(asking: Asking, output: Path, inputs: Inputs, progress: Progress) -> Answers:
    suffix, thinking = output.suffix.lower(), asking.overrides.get("thinking") in ("always", "auto")
    if suffix == ".jsonl" or not inputs.questions:
        return AnswerLines(output, inputs, remote=asking.is_remote)
    options = {"remote": asking.is_remote, "thinking": thinking, "review": asking.card.has_target}
    if suffix != ".xlsx":
        return AnswerRows(output, inputs, **options)
    from stoker.decisions.evaluation.bulk.workbook import AnswerBook

    return AnswerBook(output, inputs, progress, **options)


def _answer(asking: Asking, source: Path, inputs: Inputs, answers: Answers, progress: Progress) -> None:
    def requests(items: Iterable[Item]) -> Iterator[tuple[int, Json | None]]:
        for each in items:
            body = each.body
            yield each.line, body | {"state": composed(body["state"])} if body and inputs.header else body

    count, marked = inputs.count("NOT done"), 0
    with closing(asking.open()) as decider:
        asking.check(decider, source, tracked(requests(inputs.pending()), "Checking", count, progress))
        ahead, items = tee(inputs.pending())
        with progress("Deciding", count) as advance:
            for item, reply in zip(items, asking.replies(decider, source, requests(ahead)), strict=True):
                answers.add(item, reply.response)
                marked += any(each.get("review") for each in reply.response.get("answers", {}).values())
                advance(1)
    if asking.card.has_target:
        logger.info("%d of these %d have an answer that is marked for review", marked, count)


def _answerers(asking: Asking) -> list[object]:
    """A model goes by its identity. One at another kind of server goes by its name, as all do in the keys of 0.1.0."""
    config, how = asking.config, [asking.name, sorted(asking.overrides.items())]
    files = config.model, *config.adapters.values(), config.decisions, config.chat_template
    by_name = [
        [normpath(config.model), config.revision, config.quant, config.dtype, config.kv_cache_dtype, config.lora],
        how,
        [_stamps(each) for each in files if each],
    ]
    if asking.is_remote:
        identity = asking.card.identity
        return [[identity, how], by_name] if identity else [by_name]
    return [[find_identity(config), config.dtype, config.kv_cache_dtype, how], by_name]


def _stamps(source: str) -> list[tuple[str, int, int]]:
    """The sizes and times of local weights and calibration."""
    path = Path(source).expanduser()
    files = sorted(each for pattern in _DECISIVE_FILES for each in path.glob(pattern)) if path.is_dir() else [path]
    return [(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files if each.is_file()]
