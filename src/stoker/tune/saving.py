"""Writes the tuned model: a PEFT adapter with its readout settings, or with a head in kev's layout."""

import io
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import torch

from stoker.checkpoint import selection
from stoker.checkpoint.decision_settings import DecisionSettings, write_decision_settings
from stoker.decisions.labelled import fixed_questions
from stoker.decisions.trained_on import write_trained_on
from stoker.system.files import write_bytes, writing
from stoker.system.textfile import write_text
from stoker.tune.base import Base
from stoker.tune.decisions import stand_in_delimiters, varying_questions
from stoker.tune.dev import DevResult
from stoker.tune.learner import HEAD_DIM, Learner
from stoker.tune.output import DEV_ANSWERS, TOKENIZER_FILES
from stoker.tune.settings import TuneSettings


def save_tuned(
    folder: Path, learner: Learner, base: Base, settings: TuneSettings, dev: DevResult | None, train: Sequence[Any]
) -> None:
    """The adapter's config comes last: until it is there, the folder does not open."""
    with writing(folder):
        folder.mkdir(exist_ok=True)
    tensors = peft.get_peft_model_state_dict(learner.adapted, save_embedding_layers=False)
    write_bytes(folder / selection.ADAPTER_WEIGHTS, safetensors.torch.save(tensors, {"format": "pt"}))
    if base.template.source != (base.tokenizer.chat_template or ""):
        write_text(folder / "chat_template.jinja", base.template.source)
    if settings.objective == "pointer":
        _save_head(folder, learner, base, settings, dev)
    if settings.objective != "chat":
        readout = DecisionSettings(
            layout="question_first" if settings.layout == "question_first" else "state_first",
            temperatures=dev.temperatures if dev else {},
            questions=None if varying_questions(train) else fixed_questions(train),
        )
        write_trained_on(folder, train)
        write_decision_settings(folder / selection.DECISION_SETTINGS, readout)
    if dev and dev.answers:
        write_text(folder / DEV_ANSWERS, "".join(json.dumps(each) + "\n" for each in dev.answers))
    config = learner.adapted.peft_config["default"]
    fields = config.to_dict() | {
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "inference_mode": True,
    }
    write_text(folder / selection.ADAPTER_CONFIG, json.dumps(fields, indent=2, sort_keys=True, default=sorted))


def save_torch(path: Path, value: object) -> None:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    write_bytes(path, buffer.getbuffer())


def _save_head(folder: Path, learner: Learner, base: Base, settings: TuneSettings, dev: DevResult | None) -> None:
    delimiters = stand_in_delimiters(base.tokenizer)
    fields = {
        "base": base.name,
        "base_revision": base.revision,
        "head": {name: each.cpu() for name, each in learner.head.state_dict().items()},
        "head_dim": HEAD_DIM,
        "temperature": dev.common_temperature if dev else 1.0,
        "lora": settings.rank,
        "weights": "lora",
        "weights_dtype": "fp32" if learner.dtype == torch.float32 else "bf16",
    }
    save_torch(folder / selection.POINTER_HEAD, fields | ({"delimiters": delimiters} if delimiters else {}))
    with writing(folder):
        for name in TOKENIZER_FILES:
            if (base.folder / name).exists():
                shutil.copyfile(base.folder / name, folder / name)
