"""transformers on the dense model's shapes, with the same work."""

import inspect
import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch

from stoker.backends.torch.device import Device
from stoker.tools.doctor.finding import Finding, Status
from stoker.tools.doctor.timings import cold_start, speed
from stoker.tools.doctor.trial import Trial

TOPIC = "transformers"


def time_transformers(trial: Trial, started: float) -> Iterator[Finding]:
    """Its forward pass in a bare loop, which is quicker than its `generate`. Its failures are not stoker's."""
    try:
        yield from _time(trial, started)
    except Exception as error:
        yield Finding(TOPIC, f"not timed in full: {error}".partition("\n")[0], Status.WARNING)
    yield Finding(TOPIC, "not timed on the 35B, which it cannot hold in 8 GiB")


def _time(trial: Trial, started: float) -> Iterator[Finding]:
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    shape, work, device = trial.shape(mixture=False), trial.workload, Device(trial.device)
    placement = trial.plan(False, shape.program())[1].placement
    delta_rule = "with" if find_spec("fla") else "without"
    yield Finding(TOPIC, f"{transformers.__version__} on {shape.name}, {delta_rule} flash-linear-attention")
    config, models = transformers.AutoConfig.for_model(**shape.settings), transformers.AutoModelForCausalLM
    with device.at_work(), device.place:
        model: Any = models.from_config(config, dtype=getattr(torch, placement.dtype))  # type: ignore[no-untyped-call]
    model.eval()
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"  # by version

    def run(sequences: int, prompt: int, steps: int) -> tuple[float, float]:
        with device.at_work(), torch.inference_mode():
            tokens, cache = torch.randint(config.vocab_size, (sequences, prompt), device=device.place), None
            times = [time.perf_counter()]
            for _ in range(steps):
                out = model(tokens, use_cache=True, logits_to_keep=1, **{keyword: cache})
                tokens, cache = out.logits.argmax(-1), out[keyword]
                device.synchronize()
                times.append(time.perf_counter())
        return sequences * prompt / (times[1] - times[0]), steps - 1 and sequences * (steps - 1) / (
            times[-1] - times[1]
        )

    run(1, work.short_prompt, 1)
    yield cold_start(TOPIC, started)
    yield speed(TOPIC, work.long_prompt, None, max(run(1, work.long_prompt, 1)[0] for _ in range(2)))
    for count in 1, placement.sequences:
        yield speed(TOPIC, work.steps, count, max(run(count, work.short_prompt, work.steps)[1] for _ in range(2)))
