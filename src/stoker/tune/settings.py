"""What shapes a run. Each field is also a flag."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from stoker.config.schema import About, settings_of
from stoker.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    objective: Annotated[
        Literal["auto", "label", "pointer", "joint", "chat"],
        About("What is learnt. auto is chat for messages, joint for questions with chains, and otherwise label."),
    ] = "auto"
    rank: Annotated[int, About("The adapter's rank.", least=1)] = 16
    lora_alpha: Annotated[int | None, About("LoRA's alpha. Default: twice the rank.", least=1)] = None
    learning_rate: Annotated[float | None, About("The peak rate. Default: from the model's width.")] = None
    epochs: Annotated[float | None, About("Passes over the data. Default: from its size.")] = None
    steps: Annotated[int | None, About("Optimiser steps, in place of epochs.", least=1)] = None
    minutes: Annotated[float | None, About("Shorten the schedule so that training ends within this time.")] = None
    batch_size: Annotated[
        int | None, About("Lines in one step, over all processes. Default: 8; for an encoder, 32.", least=1)
    ] = None
    batch_tokens: Annotated[
        int | None, About("The most tokens in one forward pass. Default: 1024; on a GPU, 2048.", least=1)
    ] = None
    recompute_above: Annotated[
        int, About("A pass of more tokens than this recomputes its activations, to save memory.", least=0)
    ] = 2048
    max_length: Annotated[
        int | None,
        About("Leave out examples of more tokens. Default: refuse any over the model's context, or 8192.", least=2),
    ] = None
    allow_overlap: Annotated[bool, About("Accept dev or test lines that are also in another of the files.")] = False
    warmup: Annotated[float, About("The share of the run over which the rate rises.", least=0, most=1)] = 0.1
    weight_decay: Annotated[float, About("AdamW's weight decay.", least=0)] = 0.01
    max_grad_norm: Annotated[float, About("Clip the gradient to this norm.")] = 1.0
    shuffle_options: Annotated[
        bool | None, About("Shuffle a choice's options in each epoch. Default: where the question varies.")
    ] = None
    layout: Annotated[
        Literal["auto", "state_first", "question_first"],
        About("The prompt's order. auto puts the question first if every line asks the same one."),
    ] = "auto"
    readout_weight: Annotated[
        float, About("In joint, the direct readout's share of the loss; reasoning has the rest.", least=0, most=1)
    ] = 0.5
    dev_share: Annotated[
        float | None,
        About("Without --dev, the share of questions held out. Default: 0.1, up to 1000 lines.", least=0, most=0.5),
    ] = None
    tune_encoder: Annotated[bool, About("Tune an encoder's own weights too, and not only its heads.")] = False
    dev_passes: Annotated[int, About("How many times the dev data is scored while training.", least=1)] = 4
    save_every: Annotated[int | None, About("Steps between checkpoints. Default: a minute's worth.", least=1)] = None
    seed: Annotated[int, About("Decides the adapter's first values and every shuffle.", least=0, most=2**32 - 1)] = 0

    def __post_init__(self) -> None:
        _check(self, positive=("learning_rate", "epochs", "minutes", "max_grad_norm"))
        if self.epochs and self.steps:
            raise ConfigError("give epochs or steps, not both")
        if self.layout == "question_first" and self.objective in ("pointer", "chat"):
            raise ConfigError(f"layout applies to the objectives label and joint, not to {self.objective}")

    @property
    def lines_a_step(self) -> int:
        return self.batch_size or 8


@dataclass(frozen=True, kw_only=True)
class ChainSettings:
    samples: Annotated[int, About("Chains sampled for each question.", least=1, most=64)] = 4
    budget: Annotated[int, About("The most tokens in a chain.", least=1)] = 512
    keep: Annotated[int, About("The most chains kept for each question, shortest first.", least=1)] = 2
    vote_weight: Annotated[
        float, About("The votes' share of a soft target; the label has the rest.", least=0, most=1)
    ] = 0.3
    seed: Annotated[int, About("Decides the samples.", least=0, most=2**32 - 1)] = 0

    def __post_init__(self) -> None:
        _check(self)


def _check(settings: object, positive: tuple[str, ...] = ()) -> None:
    for setting in settings_of(type(settings)):
        setting.check(value := getattr(settings, setting.name))
        if isinstance(value, float) and not math.isfinite(value):
            raise ConfigError(f"{setting.name} must be a finite number, not {value}")
        if setting.name in positive and value is not None and value <= 0:
            raise ConfigError(f"{setting.name} must be over 0, not {value}")
