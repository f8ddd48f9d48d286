"""`stoker quantize`: from any model that loads to a GGUF file that llama.cpp runs too."""

import logging
import os
import re
from collections import Counter
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.gguf.model import open_gguf
from stoker.checkpoint.pointer_head import read_pointer_head
from stoker.checkpoint.quantize import Target, target_format
from stoker.checkpoint.selection import files_of, own_projector
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.checkpoint.weight import Weight
from stoker.config import Config
from stoker.config.schema import human
from stoker.errors import ConfigError, ModelError
from stoker.graph.program import Op, Program, Projection, Reach, Value
from stoker.graph.quantize import choose_formats, quantize_program, report_formats
from stoker.llm.bundle import open_program
from stoker.llm.decision_heads import saved_tokenizer
from stoker.models import read_classifier, text_model, trace
from stoker.models.settings import Settings
from stoker.system.progress import Progress, no_progress
from stoker.system.resources import available_memory, usable_cores
from stoker.tools.corpus import read_chunks
from stoker.tools.quantize.architecture import cut_as_stored, describe
from stoker.tools.quantize.calibration import calibrate
from stoker.tools.quantize.decisions import decision_entries
from stoker.tools.quantize.encoders import as_stored, encoder_keys, require_same_pairs
from stoker.tools.quantize.metadata import (
    PROBE,
    embedding_keys,
    general_keys,
)
from stoker.tools.quantize.projector import Projector, plan_projector
from stoker.tools.quantize.tensors import choose_encoding, takes_scale
from stoker.tools.quantize.writer import Writer, atomic_file

log = logging.getLogger("stoker")

_CALIBRATION_CONTEXT = 512


def require_same_program(source: Program, written: Program) -> None:
    for ours, theirs in zip(source.ops, written.ops, strict=False):
        if type(ours) is not type(theirs):
            raise ModelError(f"GGUF implies {_name(theirs)} where the model has {_name(ours)}")
        for field in fields(ours):
            if not _same(getattr(ours, field.name), getattr(theirs, field.name), written.context):
                raise ModelError(f"GGUF has no way to state the {field.name} of the model's {_name(ours)}")


def require_same_tokenizer(source: Tokenizer, written: Tokenizer) -> None:
    specials = (token for token, token_id in source.special_ids.items() if token_id < written.vocab_size)
    for text in (PROBE, "".join(f" a {token} b{token}c" for token in specials)):
        if source.encode(text, add_special_tokens=True) != written.encode(text, add_special_tokens=True):
            raise ModelError("GGUF has no way to state how its tokenizer cuts text")
    if lost := source.stop_ids - written.stop_ids:
        raise ModelError(f"GGUF has no way to state the stop tokens {sorted(lost)}")


def _require_same_pieces(saved: Tokenizer, written: Tokenizer) -> None:
    if saved.encode(PROBE, add_special_tokens=False) != written.encode(PROBE, add_special_tokens=False):
        raise ModelError("GGUF has no way to state how its pointer head's tokenizer cuts text")


def _name(op: Op) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", " ", type(op).__name__).lower()


def _same(a: Any, b: Any, context: int) -> bool:
    if a is None or b is None:
        return a is b
    match a:
        case (Weight(), *_):  # a table, in any number of shards
            return (sum(each.rows for each in a), a[0].columns) == (sum(each.rows for each in b), b[0].columns)
        case tuple():
            return len(a) == len(b) and all(_same(*pair, context) for pair in zip(a, b, strict=True))
        case Value():
            return bool(a.width == b.width)
        case Projection():
            return a.weight.shape == b.weight.shape and _same(a.bias, b.bias, context)
        case Reach():
            return bool(a == b) or all(not 0 < reach.window < context for reach in (a, b))
        case float() | np.ndarray():
            return np.shape(a) == np.shape(b) and np.allclose(a, b, rtol=1e-4, atol=1e-7, equal_nan=True)
    return bool(a == b)


def quantize_model(
    config: Config,
    to: str,
    output: Path,
    *,
    calibration: Path | None = None,
    chunks: int | None = None,
    progress: Progress = no_progress,
) -> None:
    target, threads, output = target_format(to), config.threads or usable_cores(), output.expanduser()
    if calibration and not target.uses_importance:
        log.warning("%s is rounded to the nearest code, so the calibration text is not used.", target.name)
    checkpoint, program = open_program(replace(config, quant=None, lora=()), or_encoder=True)
    if calibration and not program.causal:
        raise ConfigError(f"{checkpoint.name} is an encoder, which cannot be calibrated; leave out --calibration")
    _check_output(output, checkpoint, calibration)
    projector, tokenizer = _projector(checkpoint, own_projector(output), calibration), checkpoint.load_tokenizer()
    runs = []
    if calibration and target.uses_importance:
        target = replace(target, calibrated=True)
        runs = read_chunks(calibration, tokenizer, min(_CALIBRATION_CONTEXT, program.context), chunks)
    try:
        text = text_model(checkpoint)
        text, program = cut_as_stored(text, program) if program.causal else (text, program)
        writer = _plan(text, program, tokenizer, target)
        with atomic_file(output, writer.layout.size) as draft:
            writer.write_outline(draft)
            written = open_gguf(draft.path, "as GGUF")
            require_same_program(program, trace(written))
            require_same_tokenizer(tokenizer, rebuilt := written.load_tokenizer())
            if read_pointer_head(checkpoint.path) and (saved := saved_tokenizer(checkpoint.path)):
                _require_same_pieces(saved, rebuilt)
            if not program.causal and read_classifier(checkpoint, program):
                require_same_pairs(tokenizer, rebuilt)
            importance = calibrate(config, _to_calibrate(program, target, threads), runs, progress) if runs else {}
            writer.write_matrices(draft, importance, threads, progress)
            if projector:
                log.info("Wrote %s, %s", own_projector(output), human(projector.write(own_projector(output))))
    except ModelError as error:
        raise ModelError(f"cannot convert {checkpoint.name}: {error}") from None
    sizes: Counter[str] = Counter()
    for weight in writer.described.values():
        sizes[weight.format.name] += weight.nbytes
    parts = ", ".join(f"{name} {human(size)}" for name, size in sizes.most_common())
    log.info("Wrote %s, %s: %s", output, human(writer.layout.size), parts)


def _projector(checkpoint: Checkpoint, output: Path, calibration: Path | None) -> Projector | None:
    try:
        projector = plan_projector(checkpoint)
    except ModelError as error:
        log.warning("The vision tower is left out, because %s.", error)
        projector = None
    if projector:
        _check_output(output, checkpoint, calibration)
    elif os.path.exists(output):
        raise ConfigError(f"{output} would be taken for this model's projector; remove it, or choose another output")
    return projector


def _check_output(output: Path, checkpoint: Checkpoint, calibration: Path | None) -> None:
    if not os.path.exists(output):
        return
    if not output.is_file():
        raise ConfigError(f"cannot write {output}: it is not an ordinary file")
    source = checkpoint.path
    if source.is_dir():
        inputs = [file for file in source.iterdir() if file.suffix != ".gguf"]
    else:
        inputs = [*files_of(source).values()]
    if any(
        file and file.exists() and file.samefile(output) for file in (*inputs, calibration and calibration.expanduser())
    ):
        raise ConfigError(f"{output} is one of the inputs; choose another output")


def _plan(checkpoint: Checkpoint, program: Program, tokenizer: Tokenizer, target: Target) -> Writer:
    checkpoint = checkpoint if program.causal else as_stored(checkpoint, program)
    prefix, own_keys, tensors = describe(checkpoint, program)
    tokens = program.logits.width if program.causal else Settings(checkpoint.config).integer("vocab_size")
    keys = general_keys(checkpoint, tokenizer, tokens, prefix, target)
    keys |= {} if program.causal else encoder_keys(checkpoint, program, prefix)
    keys |= {f"{prefix}.{key}": value for key, value in own_keys.items()} | embedding_keys(checkpoint, prefix)
    head_keys, head_tensors = decision_entries(checkpoint, prefix)
    keys, tensors = keys | head_keys, tensors | head_tensors
    formats = choose_formats(program, target)
    encodings = {name: choose_encoding(parts, formats, takes_scale(prefix, name)) for name, parts in tensors.items()}
    rounded = {part.name for name, parts in tensors.items() if not encodings[name].exact for part in parts}
    report_formats(program, target, formats, rounded)
    if bare := sum(each.format.name == "NVFP4" and not (each.scaled or each.exact) for each in encodings.values()):
        log.warning(
            "llama.cpp ignores the scales of %d NVFP4 tensors of %s, so they are rounded without.", bare, prefix
        )
    return Writer(keys, tensors, encodings)


def _to_calibrate(program: Program, target: Target, threads: int) -> Program:
    """Eight bits change the activations too little to matter. The target serves where they would not fit in memory."""
    finer = quantize_program(program, target_format("q8_0"), threads, report=False)
    if finer.weight_bytes().total() < 0.8 * available_memory():
        return finer
    log.warning("Calibrating on the model as %s, since it does not fit in memory at eight bits.", target.name)
    return quantize_program(program, target, threads, report=False)
