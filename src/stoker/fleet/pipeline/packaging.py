"""The stages from a submission to a stored artifact."""

from pathlib import Path

from stoker.checkpoint.selection import files_of
from stoker.config.schema import human
from stoker.errors import StokerError
from stoker.fleet.artifacts import remove_folder
from stoker.fleet.pipeline import preparing
from stoker.fleet.pipeline.attempt import Attempt
from stoker.fleet.pipeline.safety import check_judge
from stoker.fleet.release import Artifact, ModelFacts, Quality

QUALITY_TEXT = Path(__file__).with_name("quality.txt")

_QUANTIZED = "model.gguf"


def validate(attempt: Attempt) -> None:
    config, submission = attempt.config, attempt.release.submission
    params, allowed = submission.generation_params, config.allowed_folder if attempt.release.remote else None
    reward = config.reward_model if submission.reward_model == "default" else submission.own_reward_model
    model = attempt.in_child(
        preparing.validate,
        ModelFacts,
        model=submission.model_repo,
        allowed=allowed,
        reward=reward,
        own_reward=submission.own_reward_model is not None,
        token=attempt.token,
        quant=submission.quant,
        default_quant=config.release_quant,
        tokens=params.max_input_tokens + params.max_output_tokens,
        has_formatter=submission.formatter is not None,
    )
    check_judge(attempt)
    attempt.keep(model=model)
    attempt.log(f"{model.architecture}, {model.parameters:,} parameters{', with an adapter' * bool(model.adapter)}")
    if model.questions:
        attempt.log(f"It is an encoder, which decides {', '.join(model.questions):.200}")
    else:
        attempt.log(f"The best of {params.best_of} is chosen by {reward or 'likelihood'}")


def quantize(attempt: Attempt) -> None:
    config, model = attempt.config, attempt.release.model
    assert model
    if model.quant is None:
        attempt.log("Not quantised")
        return
    attempt.work.mkdir(0o700, parents=True, exist_ok=True)
    quality = attempt.in_child(
        preparing.quantize,
        Quality,
        source=model.source,
        quant=model.quant,
        output=str(attempt.work / _QUANTIZED),
        text=config.quality_text or str(QUALITY_TEXT),
        tokens=config.quality_tokens,
        context=model.context,
        threads=attempt.shop.serve_settings.get("threads"),
    )
    attempt.keep(quality=quality)
    attempt.log(
        f"Against its source, on {quality.scored_tokens} tokens: KL divergence {quality.kl_divergence:.4f}, "
        f"perplexity ratio {quality.perplexity_ratio:.4f}, same top token {quality.top_token_agreement:.1%}"
    )
    if quality.kl_divergence > config.max_divergence:
        raise StokerError(
            f"quality fell too far at {model.quant}: the KL divergence is {quality.kl_divergence:.3g}, and the limit "
            f"{config.max_divergence:g}; submit it with a finer quant, or see --max-divergence"
        )


def store(attempt: Attempt) -> None:
    if attempt.release.artifact is None:  # else an earlier attempt got this far, and the work may be gone
        attempt.keep(artifact=_upload(attempt))
    remove_folder(attempt.work)


def _upload(attempt: Attempt) -> Artifact:
    release, artifacts = attempt.release, attempt.shop.artifacts
    model, prefix = release.model, release.artifact_prefix
    assert model
    sources = {"model": attempt.work / _QUANTIZED if model.quant else Path(model.source)}
    sources |= {part: Path(path) for part, path in (("adapter", model.adapter), ("reward", model.reward)) if path}
    if formatter := release.submission.formatter:
        attempt.work.mkdir(0o700, parents=True, exist_ok=True)
        sources["chat_template"] = attempt.work / "formatter.jinja"
        sources["chat_template"].write_text(formatter.chat_template(), "utf-8")
    artifacts.delete(prefix)
    files = []
    for part, source in sources.items():
        for name, path in files_of(source).items():
            files.append(file := artifacts.put(prefix, f"{part}/{name}", path, attempt.check))
            attempt.log(f"Stored {file.path}, {human(file.size)}, SHA-256 {file.sha256}")
    parts = {part: part if source.is_dir() else f"{part}/{source.name}" for part, source in sources.items()}
    return Artifact(prefix=prefix, files=tuple(files), **parts)
