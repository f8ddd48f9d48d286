import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from stoker.cli.options import with_settings
from stoker.cli.progress import show_progress
from stoker.config import Config


@with_settings
def experts(
    config: Config,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to run.")],
    prompt_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens to prefill.")] = 128,
    decode_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens to run one at a time after.")] = 256,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Report speed, disk reads and cache misses on the CPU, with --expert-memory."""
    from stoker.tools.bench.experts import measure_experts

    result = measure_experts(config, text, prompt=prompt_tokens, tokens=decode_tokens, progress=show_progress)
    if as_json:
        print(json.dumps({"model": config.model} | dataclasses.asdict(result)))
        return
    read = result.disk_bytes_per_token
    lines = {
        "In RAM": f"{result.slots} of {result.experts} experts",
        "Prefill": f"{result.prefill_tokens_per_second:.1f} tokens/s",
        "Decode": f"{result.decode_tokens_per_second:.1f} tokens/s",
        "Read from disk": "not counted on this system" if read is None else f"{read / 2**20:.1f} MiB a decoded token",
        "Misses": f"{result.miss_rate:.1%}",
        "Misses with LRU": f"{result.lru_miss_rate:.1%}",
        "Offline optimum": f"{result.optimal_miss_rate:.1%}",
    }
    for label, figure in lines.items():
        print(f"{label:<17}{figure}")
