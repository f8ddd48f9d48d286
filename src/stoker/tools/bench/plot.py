"""A load report as a picture."""

from io import BytesIO
from pathlib import Path

from matplotlib.figure import Figure

from stoker.errors import ConfigError
from stoker.system.files import write_bytes
from stoker.tools.bench.load import PERCENTILES, TIMES
from stoker.tools.bench.report import Report

_SUFFIXES = (".png", ".svg", ".pdf")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"cannot plot to {path}: its name must end in {', '.join(_SUFFIXES)}")


def plot_load(report: Report, path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(f"{report.workload['model']} at {report.subject['url']}", parse_math=False)
    throughput, *others = panels = figure.subplots(2, 2).ravel()
    cases = sorted(report.cases, key=lambda case: case.details["clients"])
    clients, missing = [case.details["clients"] for case in cases], float("nan")
    rates = [case.metrics["throughput"].median if case.metrics else missing for case in cases]
    throughput.plot(clients, rates, marker="o")
    throughput.set(title="Throughput", ylabel="generated tokens/s")
    for count, case in zip(clients, cases, strict=True):
        if case.failed:
            throughput.annotate(f"{case.failed} failed", (count, 0), color="red", ha="center", va="bottom")
    for panel, (kind, title) in zip(others, TIMES.items(), strict=True):
        for percent in PERCENTILES:
            times = [1000 * case.details.get(f"{kind}_p{percent}", missing) for case in cases]
            panel.plot(clients, times, marker="o", label=f"p{percent}")
        panel.set(title=title, ylabel="ms")
        panel.legend()
    for panel in panels:
        panel.set_xlim(clients[0] / 1.3, clients[-1] * 1.3)
        panel.set_xscale("log", base=2)
        panel.set_xticks(clients, [f"{count:g}" for count in clients])
        panel.set(xlabel="clients", ylim=(0, 1.08 * panel.get_ylim()[1]))
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    figure.savefig(picture := BytesIO(), format=path.suffix[1:].lower(), dpi=120)
    write_bytes(path, picture.getvalue())
