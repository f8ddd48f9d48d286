"""The stages that read a model's weights. They run in a child, so no model can crash or swell the control process."""

import logging
from dataclasses import replace
from pathlib import Path

from stoker.checkpoint import selection
from stoker.checkpoint.checkpoint import Checkpoint
from stoker.checkpoint.open import open_adapter, open_checkpoint
from stoker.checkpoint.selection import files_of
from stoker.config import Config
from stoker.errors import ModelError
from stoker.fleet.release import ModelFacts, Quality
from stoker.fleet.sources import Allowed, locate_allowed
from stoker.graph.adapters import adapt_program
from stoker.graph.program import Program
from stoker.llm.bundle import open_reward
from stoker.models import trace
from stoker.tools.bench.quality import measure_quality
from stoker.tools.quantize.projector import plan_projector
from stoker.tools.quantize.run import quantize_model

log = logging.getLogger("stoker")

_FLOATS = ("F32", "F16", "BF16")
_QUALITY_CONTEXT = 256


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
    if not program.head:
        raise ModelError(f"{model} does not generate text, so it cannot be released")
    adapt_program(program, [adapter] if adapter else [])
    if tokens > program.context:
        raise ModelError(f"max_input_tokens and max_output_tokens come to {tokens}; the context is {program.context}")
    if not (has_formatter or tokenizer.chat_template or (adapter and adapter.chat_template)):
        raise ModelError(f"{model} has no chat template, so its submission needs a formatter")
    reward_path = None
    if reward:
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
        parameters=sum(weight.rows * weight.columns for weight in {each.weight for each in program.projections()}),
        context=program.context,
        quant=None if quant == "none" else quant,
        source=str(path),
        adapter=str(adapter_path) if adapter_path else None,
        reward=str(reward_path) if reward_path else None,
    )


def quantize(
    *, source: str, quant: str, output: str, text: str, tokens: int, context: int, threads: int | None
) -> Quality:
    config = Config(model=source, threads=threads, device="cpu")
    try:
        quantize_model(config, quant, Path(output))
    except ModelError as error:
        raise ModelError(f"{error}; a submission with quant none is deployed as it is stored") from None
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
    if files_of(checkpoint.path).keys() & {selection.DECISION_SETTINGS, selection.POINTER_HEAD}:
        return "its decisions were calibrated on these weights"
    return None
