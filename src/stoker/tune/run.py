"""`stoker tune`, from its files to its folder. All that can be checked is checked before PyTorch is imported."""

import hashlib
import logging
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from stoker.checkpoint.identity import model_identity
from stoker.config import Config
from stoker.decisions.label_prompt import LabelPrompter
from stoker.decisions.labelled_table import Columns
from stoker.decisions.pointer_prompt import PointerPrompter
from stoker.errors import ConfigError
from stoker.system.progress import Progress, no_progress
from stoker.tune.base import Base
from stoker.tune.chats import ChatEncoder
from stoker.tune.data import DataFile, Dataset, Encoder, fitted_to, hold_out, read_files, shuffled_questions
from stoker.tune.decisions import DecisionEncoder, stand_in_delimiters
from stoker.tune.encoder.run import is_encoder, tune_heads
from stoker.tune.errors import NotFiniteError, require_extra
from stoker.tune.meter import duration
from stoker.tune.output import LAST_GOOD, Output
from stoker.tune.schedule import default_rate, planned_steps
from stoker.tune.settings import TuneSettings
from stoker.tune.verdict import Tuned, announce, majority_baseline

logger = logging.getLogger("stoker")

_LONGEST_BY_DEFAULT = 8192
# These change how a result is reached, not the result, so a run may resume with others.
_FREE_SETTINGS = ("batch_tokens", "recompute_above", "save_every", "allow_overlap", "tune_encoder")


def tune(
    config: Config,
    train: Path,
    output: Path,
    settings: TuneSettings | None = None,
    *,
    dev: Path | None = None,
    test: Path | None = None,
    columns: Columns | None = None,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> Tuned:
    """Resumes the run if `output` holds it unfinished. `test` is only checked, and compared with the others."""
    folder, settings = Output(output, overwrite), settings or TuneSettings()
    if dev and settings.dev_share is not None:
        raise ConfigError("give --dev or --dev-share, not both")
    paths = {name: path for name, path in {"train": train, "dev": dev, "test": test}.items() if path}
    files = read_files(paths, settings, columns or Columns(), progress)
    fitted_to(files["train"], settings)
    whole = dev or folder.began_without_dev
    train_file, dev_file = (files["train"], files.get("dev")) if whole else hold_out(files["train"], settings)
    if not dev_file and not train_file.has_chats:
        logger.warning("with nothing held out, the probabilities will not be calibrated")
    return (tune_heads if is_encoder(config) else tune_adapter)(
        config, train_file, dev_file, folder, settings, progress
    )


def tune_adapter(
    config: Config,
    train_file: DataFile,
    dev_file: DataFile | None,
    folder: Output,
    settings: TuneSettings,
    progress: Progress,
    *,
    judged: bool = True,
) -> Tuned:
    """Unless `judged`, it is too short a run to be expected to learn."""
    if settings.tune_encoder:
        raise ConfigError(f"--tune-encoder is for an encoder, and {config.model} is a language model")
    require_extra()
    settings = fitted_to(train_file, settings)
    base = Base.open(config)
    leave_out = settings.max_length is not None
    max_length = settings.max_length or min(_LONGEST_BY_DEFAULT, base.settings["max_position_embeddings"])
    rate = settings.learning_rate or default_rate(base.settings["hidden_size"])
    settings = replace(settings, max_length=max_length, learning_rate=rate, batch_size=settings.lines_a_step)
    train_encoder, dev_encoder = _encoders(base, settings, train_file)
    train_set = Dataset.of(train_file, train_encoder, settings.seed, max_length, progress, leave_out=leave_out)
    dev_set = (
        Dataset.of(dev_file, dev_encoder, settings.seed, max_length, progress, leave_out=leave_out)
        if dev_file
        else None
    )
    run = {
        "model": base.name,
        "revision": base.revision,
        "base": model_identity(Config(model=base.name), base.folder),
        "chat_template": hashlib.sha256(base.template.source.encode()).hexdigest(),
        "train": train_file.digest,
        "dev": dev_file and dev_file.digest,
        **{name: value for name, value in asdict(settings).items() if name not in _FREE_SETTINGS},
    }
    folder.resumes(run)
    return _train(config, base, settings, train_set, dev_set, folder, run, judged)


def _encoders(base: Base, settings: TuneSettings, train: DataFile) -> tuple[Encoder, Encoder]:
    """For training, and for dev data, which is asked as serving would ask it."""
    if settings.objective == "chat":
        return (ChatEncoder(base.tokenizer, base.template),) * 2
    if settings.objective == "pointer":
        plain = DecisionEncoder(base.tokenizer, PointerPrompter(base.tokenizer, stand_in_delimiters(base.tokenizer)))
    else:
        assert settings.layout != "auto"
        plain = DecisionEncoder(base.tokenizer, LabelPrompter(base.tokenizer, base.template, settings.layout))
    weight = settings.readout_weight if settings.objective == "joint" else 1.0
    return replace(plain, shuffled=shuffled_questions(train, settings), readout_weight=weight), plain


def _train(
    config: Config,
    base: Base,
    settings: TuneSettings,
    train: Dataset,
    dev: Dataset | None,
    output: Output,
    run: dict[str, Any],
    judged: bool,
) -> Tuned:
    from stoker.tune.learner import Learner
    from stoker.tune.saving import save_tuned
    from stoker.tune.team import Team
    from stoker.tune.trainer import Best, Trainer

    def save(folder: Path, best: Best) -> None:
        learner.load(best.weights)
        if team.leads:
            save_tuned(folder, learner, base, settings, best.dev, train.items)

    team = Team(config.device, config.threads)
    with output.held() if team.leads else nullcontext():
        learner = Learner(base, settings, team.device, config.dtype)
        if team.leads:
            if not output.resumes(run):
                output.start(run)
            logger.info(_plan(settings, len(train), sum(each.numel() for each in learner.trained.values())))
        trainer = Trainer(learner, settings, team, train, dev, output)
        try:
            best = trainer.run()
        except NotFiniteError as error:
            if not (good := trainer.last_good()):
                raise NotFiniteError(f"{error}; check the model's weights, or try --dtype float32") from None
            save(output.folder / LAST_GOOD, good)
            kept = f"{output.folder / LAST_GOOD} has the adapter of step {good.step}"
            raise NotFiniteError(f"{error}; {kept}. Try again with a lower --learning-rate and --overwrite") from None
        save(output.folder, best)
        tally, clock, metrics = trainer.tally, trainer.clock, best.dev.metrics if best.dev else {}
        before = team.from_leader(output.first_dev() if team.leads else {})
        baseline = majority_baseline(train.items, dev.items) if dev and settings.objective != "chat" else None
        counts = tally.tokens, tally.computed_tokens, tally.seconds
        tuned = Tuned(output.folder, clock.step, *counts, best.step, metrics, before, baseline)
        if team.leads:
            output.finish(run, tuned.result)
            cut = clock.step < clock.planned
            logger.info(
                "Ran %d of %d steps in %s%s, and saved step %d to %s",
                *(clock.step, clock.planned, duration(tuned.seconds), ", as far as --minutes allowed" * cut),
                *(best.step, output.folder),
            )
            advice = "Give it more --minutes" if cut else "Check the labels, or try more --epochs or another rate"
            if judged:
                announce(tuned, len(dev or ()), advice)
    return tuned


def _plan(settings: TuneSettings, lines: int, parameters: int) -> str:
    order = ", question first" if settings.layout == "question_first" else ""
    steps = f"{'up to ' if settings.minutes else ''}{planned_steps(settings, lines)} steps"
    return (
        f"Objective {settings.objective}{order}: {lines} lines, {steps}, "
        f"{parameters:,} parameters, peak rate {settings.learning_rate:g}"
    )
