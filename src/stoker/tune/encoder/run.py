"""`stoker tune` of an encoder, from its files to a folder that holds the whole model."""

import logging
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from stoker.checkpoint import selection
from stoker.checkpoint.decision_settings import DecisionSettings, write_decision_settings
from stoker.checkpoint.files import model_error
from stoker.checkpoint.open import open_model_or_adapter
from stoker.checkpoint.question_heads import write_question_heads
from stoker.checkpoint.sentence import Pooling
from stoker.config import Config
from stoker.decisions.trained_on import learnt, write_trained_on
from stoker.errors import ConfigError
from stoker.llm.bundle import Bundle, open_bundle
from stoker.models import trace
from stoker.models.heads import Dense
from stoker.system.files import writing
from stoker.system.progress import Progress
from stoker.tune.base import require_float_folder
from stoker.tune.data import DataFile
from stoker.tune.encoder.heads import embed, fit_heads, labels_of, questions_of, require_contrast
from stoker.tune.errors import require_extra
from stoker.tune.meter import duration
from stoker.tune.output import Output
from stoker.tune.settings import TuneSettings
from stoker.tune.verdict import Tuned, announce, majority_baseline

logger = logging.getLogger("stoker")

_FOR_HEADS = ("dev_share", "allow_overlap", "seed", "tune_encoder")
_FOR_WEIGHTS = ("learning_rate", "epochs", "steps", "minutes", "batch_size", "warmup", "weight_decay", "max_grad_norm")
_NOT_INHERITED = (selection.DECISION_SETTINGS, selection.QUESTION_HEADS, selection.POINTER_HEAD, selection.TRAINED_ON)


def is_encoder(config: Config) -> bool:
    """Or any other model that generates nothing."""
    access = {"revision": config.revision, "token": config.hf_token}
    checkpoint, adapter = open_model_or_adapter(config.model, offline=config.offline, **access)
    return not adapter and not trace(checkpoint).head


def tune_heads(
    config: Config, train: DataFile, dev: DataFile | None, output: Output, settings: TuneSettings, progress: Progress
) -> Tuned:
    """Whatever `output` held stays until the heads are ready."""
    began, bundle = time.monotonic(), open_bundle(config, quiet=True)
    pooling, source = _check(bundle, train, output, settings), bundle.checkpoint.path
    questions, inherited = questions_of(train), learnt(bundle.checkpoint)
    files = [(file, labels_of(file, questions)) for file in (train, dev) if file]
    require_contrast(*files[0])
    run = {"model": config.model, "base": bundle.identity.digest, "train": train.digest, "dev": dev and dev.digest}
    run |= {name: getattr(settings, name) for name in _settings_used(settings)}
    output.resumes(run)
    with output.held(), ExitStack() as stack:
        embedded = embed(config, files, progress)
        logger.info("Fitting a head for %.200s, on %d lines", ", ".join(questions), len(train.items))
        fitted, steps = fit_heads(questions, *embedded), 0
        if settings.tune_encoder:
            from stoker.tune.encoder.weights import tune_weights

            scratch = stack.enter_context(_scratch(output.folder))
            clock = tune_weights(config, source, scratch, pooling, embedded[0], settings)
            logger.info("Ran %d of %d steps", steps := clock.step, clock.planned)
            _copy(source, scratch, [name for name in _own_files(source) if "/" in name or ".safetensors" not in name])
            tuned = fit_heads(questions, *embed(replace(config, model=str(scratch), revision=None), files, progress))
            if dev:
                logger.info("Dev accuracy: %.3f frozen, and %.3f tuned", fitted.dev["accuracy"], tuned.dev["accuracy"])
            if dev and tuned.dev["accuracy"] < fitted.dev["accuracy"]:
                logger.warning("tuning the encoder did not help, so it is saved as it was")
            else:
                fitted, source = tuned, scratch
        output.start(record := run | {"files": (names := _own_files(source))})
        _copy(source, output.folder, names)
        write_trained_on(output.folder, train.items, inherited)
        write_decision_settings(output.folder / selection.DECISION_SETTINGS, DecisionSettings())
        write_question_heads(output.folder / selection.QUESTION_HEADS, fitted.heads)
        tokens = sum(len(part) for parts in embedded[0].tokens for part in parts)
        kept, seconds = steps * (source != bundle.checkpoint.path), time.monotonic() - began
        baseline = majority_baseline(train.items, dev.items) if dev else None
        result = Tuned(output.folder, steps, tokens, tokens, seconds, kept, fitted.dev, fitted.untrained, baseline)
        output.finish(record, result.result)
    logger.info("Saved the model to %s, after %s", output.folder, duration(seconds))
    announce(result, len(dev.items) if dev else 0, "Check the texts and the labels")
    return result


def _settings_used(settings: TuneSettings) -> tuple[str, ...]:
    return _FOR_HEADS + _FOR_WEIGHTS * settings.tune_encoder


def _check(bundle: Bundle, train: DataFile, output: Output, settings: TuneSettings) -> Pooling:
    name, source, embedder = bundle.config.model, bundle.checkpoint.path, bundle.heads.embedder
    if isinstance(embedder, str):
        raise model_error(name, f"neither generates nor embeds text, so it cannot be tuned: {embedder}")
    if not source.is_dir():
        raise model_error(name, "is a GGUF file; tune the encoder's folder, and then quantise the result")
    if source.resolve() == output.folder.resolve():
        raise ConfigError(f"{output.folder} is the model to be tuned; choose another output")
    if train.has_chats:
        raise ConfigError(f"{name} is an encoder, which learns labelled questions, and {train.path} has chats")
    for setting, value in asdict(settings).items():
        if setting not in _settings_used(settings) and value != getattr(TuneSettings, setting):
            scope = "only with --tune-encoder" if setting in _FOR_WEIGHTS else "to language models"
            raise ConfigError(f"{name} is an encoder, and --{setting.replace('_', '-')} applies {scope}")
    if settings.tune_encoder:
        require_extra()
        require_float_folder(bundle.checkpoint)
        if embedder.pooling not in (("mean",), ("cls",), ("lasttoken",)) or any(
            isinstance(each, Dense) for each in embedder.steps
        ):
            raise model_error(name, "has a Dense module or a pooling that --tune-encoder cannot train through")
    return embedder.pooling[0]


def _own_files(folder: Path) -> list[str]:
    return [name for name in selection.files_of(folder) if name not in _NOT_INHERITED]


def _copy(source: Path, folder: Path, names: Iterable[str]) -> None:
    with writing(folder):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """Its name is fixed, so that the next run clears up after a kill."""
    shutil.rmtree(path := folder / ".encoder.partial", ignore_errors=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
