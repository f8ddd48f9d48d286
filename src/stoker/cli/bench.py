"""`stoker bench`: measurements of a model, a server or a machine."""

import dataclasses
import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stoker.cli.options import with_settings
from stoker.cli.terminal import print_error, print_table, show_progress, whole_numbers
from stoker.config import Config, resolve
from stoker.errors import ConfigError, StokerError

if TYPE_CHECKING:
    from stoker.tools.bench.decoding import Comparison
    from stoker.tools.bench.report import Case, Report


app = typer.Typer(rich_markup_mode=None, no_args_is_help=True, help="Measure a model.")
_FIGURES = {
    "perplexity": ("Perplexity", ".4f"),
    "base_perplexity": ("Base perplexity", ".4f"),
    "perplexity_ratio": ("Perplexity ratio", ".4f"),
    "kl_divergence": ("KL divergence", ".6f"),
    "top_token_agreement": ("Top-token agreement", ".2%"),
}
Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the results as JSON, for `bench compare`.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]
_OneObject = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Rounds = Annotated[int, typer.Option(metavar="N", min=1, help="Times to measure each case.")]
_REGRESSED, _NOT_COMPARABLE = 1, 2
_JSON_VERSION = 1
_LABELS = {
    "ram": "RAM, read",
    "disk": "disk, uncached",
    "pcie_pageable": "PCIe, pageable",
    "pcie_pinned": "PCIe, pinned",
    "pcie_gather": "PCIe, gather kernel",
    "experts_cpu": "experts on the CPU",
    "experts_gpu": "experts on the GPU",
}
_Tokens = Annotated[int, typer.Option(metavar="N", min=8, help="Tokens in each reply.")]
_Rounds = Annotated[int, typer.Option(metavar="N", min=1, help="Replies to time each way.")]


@app.command()
@with_settings
def quality(
    config: Config,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to score.")],
    against: Annotated[str | None, typer.Option(metavar="BASE", help="A model to compare with, run as stored.")] = None,
    chunks: Annotated[int | None, typer.Option(metavar="N", min=1, help="Score only the first N chunks.")] = None,
    context: Annotated[int, typer.Option(metavar="N", min=8, help="Tokens in a chunk.")] = 512,
    as_json: _OneObject = False,
) -> None:
    """Report perplexity and, against another model, KL divergence and top-token agreement."""
    from stoker.tools.bench.quality import measure_quality

    result = measure_quality(config, text, against=against, context=context, chunks=chunks, progress=show_progress)
    if as_json:
        print(json.dumps({"model": config.model, "against": against, "context": context} | dataclasses.asdict(result)))
        return
    print(f"{'Scored':<21}{result.scored_tokens} tokens, in {result.chunks} chunks of {context}")
    for field, (label, style) in _FIGURES.items():
        if estimate := getattr(result, field):
            print(f"{label:<21}{estimate.value:{style}} ± {estimate.standard_error:{style}}")


@app.command()
@with_settings
def speed(
    config: Config,
    depth: Annotated[str, typer.Option(metavar="N,N", help="Tokens already in the context.")] = "0,1024",
    batch: Annotated[str, typer.Option(metavar="N,N", help="Sequences decoded together.")] = "1,8",
    prefill_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens in each prefill.")] = 256,
    decode_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Steps in each decode.")] = 32,
    rounds: Rounds = 3,
    profile: Annotated[bool, typer.Option("--profile", help="Also give the time of each operation.")] = False,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Report prefill and decode speed, as a share of this machine's limits."""
    from stoker.tools.bench.report import check_writable, save_report
    from stoker.tools.bench.speed import Grid, measure_speed

    depths, batches = whole_numbers("--depth", depth, 0, 1 << 24), whole_numbers("--batch", batch, 1, 256)
    check_writable(output)
    grid = Grid(depths, batches, prefill_tokens, decode_tokens, rounds)
    report = measure_speed(config, grid, profile=profile, progress=show_progress)
    if as_json:
        print(report.to_json())
    else:
        _print_speed(report)
    if output:
        save_report(report, output)


def _print_speed(report: "Report") -> None:
    if limits := {name: f"{rate / 1e9:.0f}" for name, rate in report.limits.items()}:
        print(
            f"Limits: memory {limits['read_bytes_per_s']} GB/s; multiply-adds {limits['integer_macs_per_s']} G/s in "
            f"integers, {limits['float_macs_per_s']} G/s in floats ({report.subject['kernels']})\n"
        )
    print_table([("", "tokens/s", "range", "of memory", "of multiply-adds"), *map(_row, report.cases)])
    for case in report.cases:
        if total := sum(case.profile.values()):
            print()
            rows = [(name, f"{1e6 * seconds:.1f}", f"{seconds / total:.1%}") for name, seconds in case.profile.items()]
            print_table([(case.name, "µs a token", "share"), *rows])


def _row(case: "Case") -> tuple[str, ...]:
    rate = case.metrics["speed"]
    shares = (f"{case.details[key]:.0%}" if case.details else "-" for key in ("memory_share", "multiply_add_share"))
    return case.name, f"{rate.median:.1f}", f"{min(rate.rounds):.1f}–{max(rate.rounds):.1f}", *shares


@app.command()
def load(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask for. Default: the first that it lists.")
    ] = None,
    concurrency: Annotated[str, typer.Option(metavar="N,N", help="Clients at once.")] = "1,2,4,8",
    prompt_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Common words in a prompt.")] = 64,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens in a reply.")] = 64,
    requests: Annotated[int, typer.Option(metavar="N", min=1, help="Requests of each client in a round.")] = 1,
    rounds: Rounds = 3,
    endpoint: Annotated[Literal["chat", "completions"], typer.Option(help="The route to call.")] = "chat",
    timeout: Annotated[float, typer.Option(metavar="SECONDS", min=0.001, help="When a request has failed.")] = 600,
    api_key: Annotated[str | None, typer.Option(metavar="KEY", envvar="STOKER_API_KEY", help="Its key.")] = None,
    output: Output = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Save a plot as .png, .svg or .pdf.")] = None,
    as_json: AsJson = False,
) -> None:
    """Report latency and throughput of any OpenAI-compatible server, at several levels of concurrency."""
    from stoker.tools.bench.load import Sweep, measure_load
    from stoker.tools.bench.report import check_writable, save_report

    check_writable(output)
    if plot:
        from stoker.tools.bench.plot import check_suffix, plot_load

        check_suffix(plot)
        check_writable(plot)
    levels = whole_numbers("--concurrency", concurrency, 1, 4096)
    sweep = Sweep(url, model, endpoint, levels, prompt_tokens, max_tokens, requests, rounds, timeout, api_key)
    report = measure_load(sweep, show_progress)
    if as_json:
        print(report.to_json())
    else:
        _print_load(report)
    if output:
        save_report(report, output)
    if plot:
        plot_load(report, plot)
    if failed := sum(case.failed for case in report.cases):
        raise StokerError(f"{failed} of the requests failed; the figures are of the others alone")


def _print_load(report: "Report") -> None:
    from stoker.tools.bench.load import PERCENTILES, TIMES

    rows = [
        ["", "", "", *(f"{kind.replace('_', ' ')}, ms" for kind in TIMES), ""],
        ["clients", "tokens/s", "requests/s", *[" / ".join(f"p{each}" for each in PERCENTILES)] * 3, "failed"],
    ]
    for case in report.cases:
        rates = [f"{case.metrics[name].median:.2f}" if case.metrics else "-" for name in ("throughput", "request_rate")]
        times = [[case.details.get(f"{kind}_p{each}") for each in PERCENTILES] for kind in TIMES]
        cells = [" / ".join("-" if each is None else f"{1000 * each:.0f}" for each in some) for some in times]
        rows.append([f"{case.details['clients']:g}", *rates, *cells, f"{case.failed} of {case.details['requests']:g}"])
    print_table(rows, labels=0)
    for case in report.cases:
        for cause, count in case.failures.items():
            print(f"With {case.name}, {count} failed: {cause}")


@app.command()
def compare(
    before: Annotated[Path, typer.Argument(metavar="A.json", help="The baseline.")],
    after: Annotated[Path, typer.Argument(metavar="B.json", help="The results to judge.")],
    threshold: Annotated[float, typer.Option(metavar="PERCENT", min=0, help="The least change that counts.")] = 10,
    anyway: Annotated[bool, typer.Option("--anyway", help="Compare across machines or workloads.")] = False,
) -> None:
    """Compare two saved results. Exits with 1 on a regression beyond noise, and 2 if they cannot be compared."""
    from stoker.tools.bench import report as judge
    from stoker.tools.bench.report import read_report

    try:
        old, new = read_report(before), read_report(after)
        reasons, changes = judge.mismatches(old, new), judge.compare(old, new, threshold / 100)
        if not changes or (reasons and not anyway):
            cure = ". --anyway compares what they share" if changes else ""
            raise ConfigError(f"not compared: {'; '.join(reasons) or 'they hold no figures'}{cure}")
    except ConfigError as error:
        print_error(error)
        raise typer.Exit(_NOT_COMPARABLE) from None
    for note in (*reasons, *judge.differences(old.subject, new.subject)):
        print(f"Note: {note}")
    rows = [("", "", "A", "B", "change", "noise", "")]
    for each in changes:
        sizes = ("", "") if each.noise is None else (f"{each.after / each.before - 1:+.1%}", f"{each.noise:+.1%}")
        rows.append((each.case, each.metric, f"{each.before:.4g}", f"{each.after:.4g}", *sizes, each.verdict))
    print_table(rows, labels=2)
    if any(each.verdict == "regression" for each in changes):
        raise typer.Exit(_REGRESSED)
    if any(each.verdict == "not compared" for each in changes):
        raise typer.Exit(_NOT_COMPARABLE)


@app.command()
def bw(
    model: Annotated[str | None, typer.Option(metavar="MODEL", help="Use its experts' shapes, and its file.")] = None,
    quant: Annotated[str | None, typer.Option(metavar="FORMAT", help="Quantise its experts, as `serve` would.")] = None,
    threads: Annotated[
        str | None, typer.Option(metavar="N", help="Compute threads. Default: the physical cores allowed.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="TEXT", help="auto, cpu, cuda, cuda:N or mps.")] = None,
    seconds: Annotated[float, typer.Option(metavar="NUMBER", min=0, max=60, help="For each figure.")] = 1.0,
    as_json: _OneObject = False,
) -> None:
    """Measure RAM, disk, PCIe and the expert kernels, alone and contended."""
    from stoker.config.schema import human
    from stoker.tools.bench.bandwidth import measure_bandwidths

    if quant and not model:
        raise typer.BadParameter("it goes with --model", param_hint="--quant")
    config = resolve(Config, {"model": model or "none", "quant": quant, "threads": threads, "device": device}, None)
    result = measure_bandwidths(config, has_model=bool(model), seconds=seconds)
    if as_json:
        print(json.dumps({"version": _JSON_VERSION} | dataclasses.asdict(result)))
        return
    print(f"Experts  shaped as in {result.experts_of}, {human(result.expert_bytes)} each")
    print(f"Threads  {result.threads}\nDisk     {result.source}\nGPU      {result.gpu or 'none'}\n")
    for name, label in _LABELS.items():
        if name in result.alone:
            print(f"{label:<30}{result.alone[name] / 1e9:>9.2f} GB/s")
        for rival, rate in result.contended.get(name, {}).items():
            print(f"{'  beside ' + _LABELS[rival]:<30}{rate / 1e9:>9.2f}")


@app.command()
@with_settings
def experts(
    config: Config,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to run.")],
    prompt_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens to prefill.")] = 128,
    decode_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens to run one at a time after.")] = 256,
    as_json: _OneObject = False,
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


@app.command()
@with_settings
def draft(config: Config, tokens: _Tokens = 200, rounds: _Rounds = 5) -> None:
    """Compare decode speed with and without --draft (default: auto), on a copy-and-edit task and on free prose."""
    from stoker.tools.bench.decoding import measure_speculation

    for result in measure_speculation(config, tokens, rounds):
        same = "the same output" if result.identical else "OTHER OUTPUT"
        print(f"{result.task:<15}{_line(result.speeds)}; {result.accepted} of {result.drafted} guesses right; {same}")


@app.command()
@with_settings
def schema(config: Config, tokens: _Tokens = 200, rounds: _Rounds = 5) -> None:
    """Compare decode speed with and without a JSON schema."""
    from stoker.tools.bench.decoding import measure_structured

    print(f"{'JSON schema':<15}{_line(measure_structured(config, tokens, rounds))}")


def _line(speeds: "Comparison") -> str:
    least, most = speeds.spread
    return f"{speeds.ratio:.2f}x ({least:.2f} to {most:.2f}): {speeds.changed:.1f} tokens/s against {speeds.plain:.1f}"


@app.command()
@with_settings
def embed(
    config: Config,
    texts: Annotated[int, typer.Option(metavar="N", min=1, help="Texts of mixed lengths.")] = 1000,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Times that each way embeds them all.")] = 3,
) -> None:
    """Compare embedding speed with transformers' on the CPU, as stored and with --quant (default: q8_0)."""
    from stoker.tools.bench.embedding import measure_embedding

    tokens, speeds = measure_embedding(config, texts, rounds)
    print(f"{texts} texts, {tokens} tokens")
    for each in speeds:
        ratio = f"{each.ratio:.2f}x ({each.spread[0]:.2f} to {each.spread[1]:.2f})"
        print(f"{each.name:<30}{each.texts_a_second:8.1f} texts/s  {ratio}  lowest cosine {each.cosine:.5f}")


@app.command()
@with_settings
def decide(
    config: Config,
    questions: Annotated[int, typer.Option(metavar="N", min=2, help="Questions to compare with one.")] = 8,
    state_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens that the questions share.")] = 600,
    question_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="Each question's own tokens.")] = 25,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Requests to time each way.")] = 5,
) -> None:
    """Compare the time of several typed questions about one state with the time of one."""
    from stoker.tools.bench.decisions import measure_forking

    result = measure_forking(config, state_tokens, question_tokens, questions, rounds)
    print(f"{'Prompt':<15}a state of {result.state_tokens} tokens, and questions of {result.question_tokens}")
    for cost in (result.one, result.many):
        label = f"{cost.questions} question{'s' * (cost.questions > 1)}"
        print(f"{label:<15}{statistics.median(cost.seconds):.3f} s, {cost.computed_tokens} tokens computed")
    print(f"{'Ratio':<15}{result.ratio:.2f}x ({min(result.ratios):.2f} to {max(result.ratios):.2f})")
