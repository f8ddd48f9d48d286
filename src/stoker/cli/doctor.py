import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from stoker.tools.doctor.finding import Finding, Status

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
    from stoker.tools.doctor.examine import examine

    if device and not gpu:
        raise typer.BadParameter("it goes with --gpu", param_hint="--device")
    failed = False
    for finding in (_as_json if as_json else _as_lines)(examine((device or "cuda") if gpu else None)):
        failed |= finding.status == Status.FAILED
    raise typer.Exit(failed)


def _as_lines(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        cure = f"\n{'':<22}{finding.cure}" if finding.cure else ""
        print(f"{finding.status:<9}{finding.topic:<13}{finding.text}{cure}", flush=True)
        yield finding


def _as_json(findings: Iterable[Finding]) -> Iterator[Finding]:
    """One object, printed a finding to a line as they come, so that a run that is cut short leaves what it found."""
    print(f'{{"version": {_JSON_VERSION}, "findings": [', end="")
    try:
        for index, finding in enumerate(findings):
            print("," * bool(index), json.dumps(dataclasses.asdict(finding)), sep="\n", end="", flush=True)
            yield finding
    finally:
        print("\n]}")
