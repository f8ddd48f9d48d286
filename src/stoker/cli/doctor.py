import dataclasses
import json
from typing import Annotated

import typer

from stoker.doctor.finding import Finding, Status

_JSON_VERSION = 1


def doctor(
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Also check every kernel and strategy on a GPU, and time two models.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For --gpu: cuda:N or mps, or cpu for a rehearsal in miniature.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Report what this machine has, what is wrong with it, and how to mend that."""
    from stoker.doctor.examine import examine

    if device and not gpu:
        raise typer.BadParameter("it goes with --gpu", param_hint="--device")
    findings = []
    for finding in examine((device or "cuda") if gpu else None):
        findings.append(finding)
        if not as_json:
            _print(finding)
    if as_json:
        print(json.dumps({"version": _JSON_VERSION, "findings": list(map(dataclasses.asdict, findings))}))
    raise typer.Exit(any(finding.status == Status.FAILED for finding in findings))


def _print(finding: Finding) -> None:
    cure = f"\n{'':<22}{finding.cure}" if finding.cure else ""
    print(f"{finding.status:<9}{finding.topic:<13}{finding.text}{cure}", flush=True)
