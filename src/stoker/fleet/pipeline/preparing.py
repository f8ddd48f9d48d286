"""The stages that read a model's weights. They run in a child, so no model can crash or swell the control process."""

import logging
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from stoker.checkpoint import selection
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.open import open_adapter, open_checkpoint
from stoker.checkpoint.selection import files_of
from stoker.config import Config
from stoker.decisions.evaluation.local import LocalDecider
from stoker.decisions.metrics import LEAST_PROBABILITY
from stoker.errors import ModelError
from stoker.fleet.release import ModelFacts, Quality
from stoker.fleet.sources import Allowed, locate_allowed
from stoker.graph.adapters import adapt_program
from stoker.graph.program import Program
from stoker.llm.bundle import open_reward
from stoker.llm.decision_heads import read_question_heads
from stoker.models import trace
from stoker.system.textfile import Json, read_text
from stoker.tools.bench.quality import measure_quality
from stoker.tools.quantize.projector import plan_projector
from stoker.tools.quantize.run import quantize_model

log = logging.getLogger("stoker")

_FLOATS = ("F32", "F16", "BF16")
_QUALITY_CONTEXT, _STATE_WORDS = 256, 20


def validate(
    *,
    model: str,
    reward: str | None,
    own_reward: bool,
    allowed: Allowed,
    token: str | None,
    quant: str | None,
    default_quant: str,
    tokens: int,
    has_formatter: bool,
) -> ModelFacts:
    """Downloads what is on the hub, and checks all that can be known without running the model."""
    path, adapter_path = _locate_with_base(model, allowed, token)
    checkpoint, adapter = open_checkpoint(str(path)), open_adapter(str(adapter_path)) if adapter_path else None
    program, tokenizer = trace(checkpoint), checkpoint.load_tokenizer()
    questions = _questions(checkpoint, program)
    if not (program.head or questions):
        raise ModelError(f"{model} does not generate text, and has no heads for decisions, so it cannot be released")
    adapt_program(program, [adapter] if adapter else [])
    if not questions and tokens > program.context:
        raise ModelError(f"max_input_tokens and max_output_tokens come to {tokens}; the context is {program.context}")
    if not (questions or has_formatter or tokenizer.chat_template or (adapter and adapter.chat_template)):
        raise ModelError(f"{model} has no chat template, so its submission needs a formatter")
    reward_path = None
    if reward and not questions:
        rights = (allowed, token) if own_reward else (None, None)
        reward_path, reward_adapter = _locate_with_base(reward, *rights)
        if reward_adapter:
            raise ModelError(f"the reward model {reward} is an adapter; merge it into its base first")
        open_reward(Config(model=model, reward_model=str(reward_path)))
    if quant is None and (reason := _why_keep(checkpoint, program)):
        log.info("It will be deployed as it is stored, since %s.", reason)
        quant = "none"
    quant = quant or default_quant
    return ModelFacts(
        architecture=next(iter(checkpoint.config.get("architectures") or ()), checkpoint.config["model_type"]),
        parameters=checkpoint.parameters,
        context=program.context,
        quant=None if quant == "none" else quant,
        source=str(path),
        adapter=str(adapter_path) if adapter_path else None,
        reward=str(reward_path) if reward_path else None,
        questions=questions or None,
    )


def quantize(
    *, source: str, quant: str, output: str, text: str, tokens: int, context: int, threads: int | None
) -> Quality:
    config = Config(model=source, threads=threads, device="cpu")
    try:
        quantize_model(config, quant, Path(output))
    except ModelError as error:
        raise ModelError(f"{error}; a submission with quant none is deployed as it is stored") from None
    if questions := _questions(checkpoint := open_checkpoint(source), trace(checkpoint)):
        return _decision_quality(config, quant, output, read_text(Path(text)).split()[:tokens], questions)
    context = min(context, tokens, _QUALITY_CONTEXT)
    found = measure_quality(
        replace(config, model=output), Path(text), against=source, context=context, chunks=tokens // context
    )
    assert found.kl_divergence and found.perplexity_ratio and found.top_token_agreement
    return Quality(
        quant=quant,
        scored_tokens=found.scored_tokens,
        kl_divergence=found.kl_divergence.value,
        perplexity_ratio=found.perplexity_ratio.value,
        top_token_agreement=found.top_token_agreement.value,
    )


def _questions(checkpoint: Checkpoint, program: Program) -> Json:
    return {id: each.question for id, each in read_question_heads(checkpoint, program).items()}


def _decision_quality(config: Config, quant: str, output: str, words: list[str], questions: Json) -> Quality:
    """Answers stand in for next tokens."""
    states = [" ".join(words[start : start + _STATE_WORDS]) for start in range(0, len(words), _STATE_WORDS)]
    runs = []
    for model in (config.model, output):
        with closing(LocalDecider(replace(config, model=model))) as decider:
            runs.append([decider.decide({"state": each, "questions": questions}) for each in states])
    source, rounded = (
        [np.array([*answer["probabilities"].values()]) for each in run for answer in each["answers"].values()]
        for run in runs
    )
    pairs = [(p.clip(LEAST_PROBABILITY), q.clip(LEAST_PROBABILITY)) for p, q in zip(source, rounded, strict=True)]
    divergence = fmean(p @ np.log(p / q) for p, q in pairs)
    return Quality(
        quant=quant,
        scored_tokens=sum(each["usage"]["input_tokens"] for each in runs[0]),
        kl_divergence=divergence,
        perplexity_ratio=math.exp(divergence),
        top_token_agreement=fmean(p.argmax() == q.argmax() for p, q in pairs),
    )


def _locate_with_base(source: str, allowed: Allowed, token: str | None) -> tuple[Path, Path | None]:
    """The model, and the adapter if `source` is one. Its base is no less the submitter's choice than it is."""
    path = locate_allowed(source, allowed, token=token)
    if selection.ADAPTER_CONFIG not in files_of(path):
        return path, None
    config = open_adapter(str(path)).config
    if config.base is None:
        raise ModelError(f"{source} is an adapter with no base_model_name_or_path")
    return locate_allowed(config.base, allowed, revision=config.revision, token=token), path


def _why_keep(checkpoint: Checkpoint, program: Program) -> str | None:
    if (stored := program.weight_bytes().most_common(1)[0][0]) not in _FLOATS:
        return f"it is {stored} already"
    try:
        plan_projector(checkpoint)
    except ModelError as error:
        return f"a GGUF file would lack its vision tower ({error})"
    if files_of(checkpoint.path).keys() & {
        selection.DECISION_SETTINGS,
        selection.POINTER_HEAD,
        selection.QUESTION_HEADS,
    }:
        return "its decisions were calibrated on these weights"
    return None
