"""A submission as the API shows it, with Chaiverse's field names."""

from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from stoker.fleet.figures import proportion_error, throughput_at
from stoker.fleet.release import Release


def record_of(release: Release) -> dict[str, Any]:
    """Without what the arena adds."""
    submission, model, safety = release.submission, release.model, release.safety
    created, params = datetime.fromtimestamp(int(release.created), UTC), submission.generation_params
    score = safety.safe / safety.samples if safety else None
    record: dict[str, Any] = msgspec.to_builtins(
        {
            "submission_id": release.submission_id,
            "status": release.status,
            "reason": release.reason,
            "task": release.task,
            "timestamp": created.isoformat(),
            "us_pacific_date": created.astimezone(ZoneInfo("America/Los_Angeles")).date().isoformat(),
            "submission_type": "basic",
            **msgspec.structs.asdict(submission),
            "best_of": params.best_of,
            "max_input_tokens": params.max_input_tokens,
            "max_output_tokens": params.max_output_tokens,
            "model_group": submission.model_repo[:24],
            "model_architecture": model and model.architecture,
            "model_num_parameters": model and model.parameters,
            "model_size": model and f"{round(model.parameters / 1e9)}B",
            "quality": release.quality,
            "artifact": release.artifact,
            "stress_check": release.stress_check,
            "latencies": release.latencies,
            "throughput_3p7s": throughput_at(release.latencies),
            "family_friendly_score": score,
            "family_friendly_standard_error": safety and proportion_error(safety.safe / safety.samples, safety.samples),
            "safety": safety,
        }
    )
    return record
