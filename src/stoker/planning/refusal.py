"""Saying why no arrangement on GPUs fits, and what would."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from stoker.errors import ConfigError
from stoker.planning.arrangements import candidates
from stoker.planning.ledger import Ledger
from stoker.planning.memory_plan import SHORTEST_CONTEXT, human

_RELAXED: dict[str, Any] = {
    "max_num_seqs": None,
    "max_num_batched_tokens": None,
    "kv_reserve_tokens": None,
    "gpu_memory_utilization": None,
    "expert_memory": None,
    "device_map": None,
    "moe_strategy": "auto",
}


def refusal(ledger: Ledger) -> ConfigError:
    budgets = min((each.budgets for each in candidates(ledger)), key=lambda all: sum(max(0, -b.slack) for b in all))
    worst = min(budgets, key=lambda budget: budget.slack)
    largest = sorted(worst.items.items(), key=lambda item: -item[1])[:3]
    return ConfigError(
        f"{ledger.config.model} does not fit: {'RAM' if worst.device == 'cpu' else worst.device} is "
        f"{human(-worst.slack)} short, with {human(worst.free)} free and a margin of {human(worst.margin)} "
        f"({', '.join(f'{name} {human(size)}' for name, size in largest)}). It would fit {' or '.join(_cures(ledger))}"
    )


def _cures(ledger: Ledger) -> list[str]:
    config = ledger.config

    def fits(**changes: Any) -> bool:
        return any(each.fits for each in candidates(replace(ledger, config=replace(config, **changes))))

    def fails_with(tokens: int) -> bool:
        return not fits(max_model_len=tokens, kv_reserve_tokens=None)

    cures = []
    contexts = range(SHORTEST_CONTEXT, config.max_model_len or min(ledger.model.context, 2048), SHORTEST_CONTEXT)
    if count := bisect_left(contexts, True, key=fails_with):
        reserve = " and no --kv-reserve-tokens" if config.kv_reserve_tokens else ""
        cures.append(f"with --max-model-len {contexts[count - 1]}{reserve}")
    for name, default in _RELAXED.items():
        if getattr(config, name) != default and fits(**{name: default}):
            cures.append(f"without --{name.replace('_', '-')}")
    return cures or ["with weights that much smaller: use a quantised file or --quant"]
