"""`stoker tune`, from its files to its folder. All that can be checked is checked before PyTorch is imported."""

import hashlib
import logging
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from stoker.checkpoint.identity import model_identity
from stoker.config import Config
from stoker.decisions.label_prompt import LabelPrompter
from stoker.decisions.pointer_prompt import PointerPrompter
from stoker.tune.base import Base
from stoker.tune.chats import ChatEncoder
from stoker.tune.data import DataFile, Dataset, Encoder, check_apart, fitted_to, shuffled_questions
from stoker.tune.decisions import DecisionEncoder, stand_in_delimiters
from stoker.tune.errors import NotFiniteError, require_extra
from stoker.tune.meter import duration
from stoker.tune.output import LAST_GOOD, Output
from stoker.tune.schedule import default_rate, planned_steps
from stoker.tune.settings import TuneSettings

logger = logging.getLogger("stoker")

_LONGEST_BY_DEFAULT = 8192
# These change how a result is reached, not the result, so a run may resume with others.
_FREE_SETTINGS = ("batch_tokens", "recompute_above", "save_every", "allow_overlap")


@dataclass(frozen=True)
class Tuned:
    """`dev` has the metrics of `best_step`, whose weights were saved, after calibration."""

    output: Path
    steps: int
    tokens: int
    computed_tokens: int
    seconds: float
    best_step: int
    dev: dict[str, float]


def tune(
    config: Config,
    train: Path,
    output: Path,
    settings: TuneSettings | None = None,
    *,
    dev: Path | None = None,
    test: Path | None = None,
    overwrite: bool = False,
) -> Tuned:
    """Resumes the run if `output` holds it unfinished. `test` is only checked, and compared with the others."""
    require_extra()
    folder, settings = Output(output, overwrite), settings or TuneSettings()
    train_file = DataFile.read(train, settings.objective)
    settings = fitted_to(train_file, settings)
    dev_file, test_file = (DataFile.read(path, settings.objective) if path else None for path in (dev, test))
    check_apart(filter(None, (train_file, dev_file, test_file)), settings)
    if not dev and settings.objective != "chat":
        logger.warning("without --dev, the probabilities will not be calibrated")

    base = Base.open(config)
    leave_out = settings.max_length is not None
    max_length = settings.max_length or min(_LONGEST_BY_DEFAULT, base.settings["max_position_embeddings"])
    rate = settings.learning_rate or default_rate(base.settings["hidden_size"])
    settings = replace(settings, max_length=max_length, learning_rate=rate)
    train_encoder, dev_encoder = _encoders(base, settings, train_file)
    train_set = Dataset.of(train_file, train_encoder, settings.seed, max_length, leave_out=leave_out)
    dev_set = Dataset.of(dev_file, dev_encoder, settings.seed, max_length, leave_out=leave_out) if dev_file else None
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
    return _train(config, base, settings, train_set, dev_set, folder, run)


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
) -> Tuned:
    from stoker.tune.learner import Learner
    from stoker.tune.saving import save_tuned
    from stoker.tune.team import Team
    from stoker.tune.trainer import Best, Trainer

    def save(folder: Path, best: Best) -> None:
        learner.load(best.weights)
        if team.leads:
            save_tuned(folder, learner, base, settings, best.dev)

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
        tally, metrics = trainer.tally, best.dev.metrics if best.dev else {}
        steps = trainer.clock.step
        tuned = Tuned(output.folder, steps, tally.tokens, tally.computed_tokens, tally.seconds, best.step, metrics)
        if team.leads:
            output.finish(run, {name: value for name, value in vars(tuned).items() if name != "output"})
            logger.info("Saved step %d of %d to %s, after %s", best.step, steps, output.folder, duration(tuned.seconds))
    return tuned


def _plan(settings: TuneSettings, lines: int, parameters: int) -> str:
    order = ", question first" if settings.layout == "question_first" else ""
    steps = f"{'up to ' if settings.minutes else ''}{planned_steps(settings, lines)} steps"
    return (
        f"Objective {settings.objective}{order}: {lines} lines, {steps}, "
        f"{parameters:,} parameters, peak rate {settings.learning_rate:g}"
    )
