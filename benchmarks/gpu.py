"""Timings on a GPU host, on models of real shapes with random weights. `make test-gpu` runs each.

With no card they run in miniature on the CPU, where the figures mean nothing.
"""

import argparse
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import tokenizers

from stoker import _native
from stoker.checkpoint.weight import Weight
from stoker.config import Config
from stoker.engine.engine import Engine
from stoker.engine.request import Delta, Event, Failed, Group, Probe, Request, SamplingParams
from stoker.planning.hardware import probe
from stoker.planning.plan import ModelOutline
from stoker.planning.planner import plan_model
from stoker.tools.bench.invented import QWEN_2B, QWEN_9B, Shape, miniature
from stoker.tools.doctor.finding import Status
from stoker.tools.doctor.trial import Trial

Figures = dict[str, Any]

# As Qwen's model cards recommend.
QWEN_SAMPLING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}
CLIENT_PROCESSES = 8


def dense(trial: Trial) -> Figures:
    return _as_doctor_times(trial, mixture=False)


def mixture(trial: Trial) -> Figures:
    return _as_doctor_times(trial, mixture=True)


def _as_doctor_times(trial: Trial, mixture: bool) -> Figures:
    from stoker.tools.doctor.timings import time_model

    findings = list(time_model(trial, mixture, time.time()))
    assert all(each.status != Status.FAILED for each in findings), findings
    return {"findings": [each.text for each in findings]}


def decision(trial: Trial) -> Figures:
    """Six questions of 32 tokens about a new state of 128, and about one that is cached."""
    with closing(_engine(trial, QWEN_9B, device=trial.device, backend="torch")) as engine:

        def decide(state: list[int]) -> float:
            ends, group = SimpleQueue[Event](), Group(str(random.random()), 6)
            prompts, began = [state + _tokens(32, engine.vocab_size) for _ in range(group.size)], time.perf_counter()
            for index, prompt in enumerate(prompts):
                asked = Request(f"{group.id} {index}", prompt, SamplingParams(max_tokens=0), probe=Probe([1, 2, 3]))
                engine.submit(replace(asked, group=group, marks=[len(state)]), partial(_note_end, ends))
            assert not any(isinstance(ends.get(), Failed) for _ in prompts)
            return 1000 * (time.perf_counter() - began)

        states = [_tokens(128, engine.vocab_size) for _ in range(21 if trial.gpu else 2)]
        new, cached = zip(*((decide(state), decide(state)) for state in states), strict=True)
    return {"new state, ms": statistics.median(new), "cached state, ms": statistics.median(cached)}


def _note_end(ends: SimpleQueue[Event], event: Event) -> None:
    if isinstance(event, Failed | Delta):
        ends.put(event)


def threads(trial: Trial) -> Figures:
    """The native kernels on Qwen3.5-2B in Q4_K, in tokens a second, from one thread to every core."""
    from stoker.tools.doctor.timings import time_requests

    shape, cores = replace(QWEN_2B, format_of=lambda _: "Q4_K" if trial.gpu else "Q4_0"), trial.hardware.cores
    figures: Figures = {"kernels": _native.instruction_sets()[0], "processor": _processor()}
    for count in sorted({cores, *(1 << power for power in range(cores.bit_length()))}):
        with closing(_engine(trial, shape, device="cpu", threads=count)) as engine:
            prefill = max(time_requests(engine, 1, 128, 1)[0] for _ in range(2))
            one, eight = (time_requests(engine, each, 2, 12 if count < 4 else 32)[1] for each in (1, 8))
        figures[f"{count} threads"] = {"prefill": prefill, "decode": one, "decode, 8 sequences": eight}
    return figures


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unknown")


def _engine(trial: Trial, shape: Shape, **settings: Any) -> Engine:
    from stoker.tools.doctor.timings import start_engine

    program = (shape if trial.gpu else miniature(shape)).program()
    hardware = trial.hardware if settings["device"] != "cpu" else replace(trial.hardware, gpus=())
    config = Config(model=shape.name, max_model_len=4096, **settings)
    return start_engine(config, program, plan_model(ModelOutline(config, program), hardware).placement, temperature=0)


def _tokens(count: int, vocabulary: int) -> list[int]:
    return [random.randrange(vocabulary) for _ in range(count)]


def server(trial: Trial) -> Figures:
    """`stoker serve` on Qwen3.5-2B, over HTTP. Its first start has no compiled kernels, and its second has."""
    shape, clients = (QWEN_2B, 256) if trial.gpu else (miniature(QWEN_2B), CLIENT_PROCESSES)
    reply, long = (512, 2048) if trial.gpu else (4, 64)
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(CLIENT_PROCESSES, get_context("spawn")) as pool:
        _save(shape, Path(name))
        for start in ("first", "second"):
            began = time.perf_counter()
            with _serving(Path(name), trial.device) as port:
                ask = partial(_complete, port, name, shape.settings["vocab_size"])
                ask(64, max_tokens=1)
                figures[f"{start} start to a token, s"] = time.perf_counter() - began
                if start == "first":
                    continue
                figures["one-token readout, ms"] = 1000 * statistics.median(ask(64, max_tokens=1) for _ in range(21))
                load = partial(_load, pool, ask)
                load(clients, 1, 16, max_tokens=2)
                figures["prefill, tokens/s"] = long * load(clients // 8 * 2, 2, long, max_tokens=1)
                for label, stream in (("whole", False), ("streamed", True)):
                    rate = load(clients, 1, 128, max_tokens=reply, stream=stream, **QWEN_SAMPLING)
                    figures[f"{clients} clients, {label}, tokens/s"] = reply * rate
                figures["one client, tokens/s"] = reply / ask(16, max_tokens=reply, stream=True, **QWEN_SAMPLING)
    return figures


def _save(shape: Shape, folder: Path) -> None:
    import safetensors.torch
    import torch

    def tensor(weight: Weight) -> torch.Tensor:
        kind = torch.bfloat16 if weight.format.name == "BF16" else torch.float32
        return torch.from_numpy(weight.read(0, weight.rows)).view(kind).view(weight.shape)

    shape.program(weights := dict[str, Weight]())
    safetensors.torch.save_file({name: tensor(each) for name, each in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(dict(shape.settings)))
    pieces = {f"Ġw{index:x}": index for index in range(shape.settings["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


@contextmanager
def _serving(folder: Path, device: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "stoker", "serve", str(folder), "--port", str(port), "--device", device]
    caches = {"TRITON_CACHE_DIR": str(folder / "triton"), "XDG_CACHE_HOME": str(folder / "cache")}
    with subprocess.Popen([*command, "--backend", "torch"], env=os.environ | caches) as process:
        try:
            while not _is_ready(port):
                assert process.poll() is None, "the server ended before it was ready"
                time.sleep(0.05)
            yield port
        finally:
            process.terminate()


def _is_ready(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _complete(port: int, model: str, vocabulary: int, length: int, **fields: Any) -> float:
    """Seconds for a new prompt. The reply is not parsed, so that clients cost little."""
    body = json.dumps({"model": model, "prompt": _tokens(length, vocabulary), "ignore_eos": True, **fields})
    began = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        reply = connection.getresponse().read()
    assert b'"length"' in reply[-2000:], reply[-2000:]
    return time.perf_counter() - began


def _load(
    pool: ProcessPoolExecutor, ask: Callable[..., float], clients: int, each: int, length: int, **fields: Any
) -> float:
    """Requests a second, from the first sent to the last answered."""
    processes, began = min(clients, CLIENT_PROCESSES), time.perf_counter()
    work = partial(_in_threads, partial(ask, length, **fields), each)
    requests = sum(pool.map(work, [clients // processes] * processes))
    return requests / (time.perf_counter() - began)


def _in_threads(ask: Callable[[], float], each: int, clients: int) -> int:
    with ThreadPoolExecutor(clients) as pool:
        return len(list(pool.map(lambda _: ask(), range(clients * each))))


def main() -> None:
    timings = {each.__name__: each for each in (dense, server, decision, mixture, threads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timing", choices=timings)
    parser.add_argument("--output", type=Path, help="a file for the figures, as JSON")
    arguments, machine = parser.parse_args(), probe()
    trial = Trial(replace(machine, gpus=machine.gpus[:1]))
    figures = {"card": trial.gpu.name if trial.gpu else None} | timings[arguments.timing](trial)
    print(json.dumps(figures, indent=1))
    if arguments.output:
        arguments.output.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
