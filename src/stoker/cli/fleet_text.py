"""The fleet's replies, as text."""

import time
from typing import Any

from stoker.cli.tables import plain_table

Json = dict[str, Any]


def heading(found: Json) -> str:
    return f"{found['submission_id']} is {_status(found)}" + (f": {found['reason']}" if found["reason"] else "")


def record(found: Json) -> str:
    quality, artifact, stress, safety = (found[name] for name in ("quality", "artifact", "stress_check", "safety"))
    facts = {
        "Model": found["model_repo"],
        "Aliases": ", ".join(found["aliases"]),
        "Quantised": quality and "{quant}, KL divergence {kl_divergence:.4f}".format_map(quality),
        "Artifact": artifact and f"{sum(file['size'] for file in artifact['files']) / 2**20:,.1f} MiB",
        "Stress check": stress and "{requests} requests, {failed} failed, mean {mean:.3f} s".format_map(stress),
        "Safety": safety and f"{_safety(found)} of {safety['samples']} replies, model-labelled by {safety['judge']}",
        "Battles": found["num_battles"] and "{num_wins:g} won of {num_battles}".format_map(found),
    }
    parts = ["\n".join([heading(found), *(f"  {name}: {value}" for name, value in facts.items() if value)])]
    if stages := [(each["name"], each["status"], _number(each["seconds"], ".1f")) for each in found["stages"]]:
        parts.append(plain_table(("STAGE", "STATUS", "SECONDS"), stages))
    if latencies := found["latencies"]:
        rows = [(each["batch_size"], f"{each['throughput']:.2f}", f"{each['latency_mean']:.3f}") for each in latencies]
        parts.append(plain_table(("BATCH", "REQUESTS/S", "MEAN LATENCY, S"), rows))
    return "\n\n".join(parts)


def listing(records: list[Json]) -> str:
    rows = [(each["submission_id"], _status(each), ",".join(each["aliases"]), each["model_repo"]) for each in records]
    return plain_table(("SUBMISSION", "STATUS", "ALIASES", "MODEL"), rows)


def log(lines: list[Json]) -> str:
    return "\n".join(
        f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(each['time']))}  {each['stage']:<12}  {each['text']}"
        for each in lines
    )


def leaderboard(ranked: list[Json], *, model_labelled: bool) -> str:
    rows = [
        (
            *(each["submission_id"], each["status"], _number(each["rating"], ".0f")),
            "-" if each["rating"] is None else "{rating_low:.0f} to {rating_high:.0f}".format_map(each),
            *(each["num_battles"], _number(each["win_ratio"], ".1%"), _safety(each)),
        )
        for each in ranked
    ]
    table = plain_table(("SUBMISSION", "STATUS", "RATING", "95% INTERVAL", "BATTLES", "WON", "SAFETY"), rows)
    return f"{table}\n\nThese battles are model-labelled." if model_labelled else table


def move(moved: Json) -> str:
    earlier = f", in place of {moved['previous']}" if moved["previous"] not in (None, moved["submission_id"]) else ""
    return "; forced, although ".join([f"{moved['alias']} is {moved['submission_id']}{earlier}", *moved["regressions"]])


def _status(found: Json) -> str:
    return str(found["status"]) + " (restarting)" * (found["status"] == "deployed" and not found["ready"])


def _safety(found: Json) -> str:
    score = found["family_friendly_score"]
    return "-" if score is None else f"{score:.3f} ± {found['family_friendly_standard_error']:.3f}"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
