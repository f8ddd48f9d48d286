"""How fast experts can be read, copied and computed: each alone, and while another competes for the memory bus."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stoker import _native
from stoker.backends.cpu.threads import compute_pool
from stoker.backends.experts.cpu import CpuExperts
from stoker.checkpoint.files import File, uncached_reads
from stoker.checkpoint.hub import download_folder
from stoker.config import Config
from stoker.errors import ConfigError
from stoker.llm.bundle import open_program
from stoker.planning.devices import find_hardware
from stoker.planning.experts import expert_ops
from stoker.tools.bench.invented import QWEN_35B
from stoker.tools.bench.limits import ExpertSample, Transfer, rates, uncached_bytes

_RIVALS = (("experts_cpu", "pcie_pinned"), ("experts_cpu", "pcie_gather"), ("experts_cpu", "disk"))
_READERS = 8  # as many reads in flight as the experts' disk tier has
_TRIAL_FILE_BYTES = 256 << 20


@dataclass(frozen=True)
class Bandwidths:
    """In bytes a second. `contended[a][b]` is a's while b runs. `source` is where the disk was read."""

    experts_of: str
    expert_bytes: int
    threads: int
    gpu: str | None
    source: str
    alone: dict[str, float]
    contended: dict[str, dict[str, float]]


def measure_bandwidths(config: Config, *, has_model: bool, seconds: float) -> Bandwidths:
    """Without a model that has experts, they have the shapes of the 35B's. Each figure takes `seconds`."""
    checkpoint, program = open_program(config) if has_model else (None, None)
    own = expert_ops(program.body) if program else []
    op = (own or expert_ops(QWEN_35B.having(num_hidden_layers=1).program().body))[0]
    gpu = next(iter(find_hardware(config).gpus), None)
    sample, pool = ExpertSample(op, uncached_bytes()), compute_pool(config.threads)
    isa = _native.instruction_sets()[0]

    def read_ram() -> int:
        _native.read_bandwidth(pool, isa, sample.blobs.reshape(-1))
        return sample.blobs.nbytes

    with ExitStack() as stack:
        path = _largest_file(checkpoint.path) if checkpoint else stack.enter_context(_trial_file())
        works = {
            "ram": read_ram,
            "disk": stack.enter_context(_disk_reads(File(path), sample.packed.blob_bytes)),
            "experts_cpu": _cpu_experts(sample, CpuExperts(pool, isa, sample.width)),
        }
        if gpu or config.backend == "torch":
            from stoker.tools.bench.device_bandwidth import device_works

            works |= stack.enter_context(device_works(gpu, sample))
        alone = {name: rates([work], seconds)[0] for name, work in works.items()}
        contended: dict[str, dict[str, float]] = {}
        for pair in _RIVALS:
            if pair[1] in works:
                for name, rival, rate in zip(pair, pair[::-1], rates([works[n] for n in pair], seconds), strict=True):
                    contended.setdefault(name, {})[rival] = rate
    experts_of, source = config.model if own else QWEN_35B.name, path if checkpoint else path.parent
    device = f"{gpu.device} ({gpu.name})" if gpu else None
    return Bandwidths(experts_of, sample.packed.blob_bytes, pool.threads, device, str(source), alone, contended)


def _cpu_experts(sample: ExpertSample, cpu: CpuExperts) -> Transfer:
    """One token through one layer, as in decoding."""
    layer, routes = cpu.add(sample.op, sample.packed, sample), itertools.cycle(sample.routes)
    x = np.random.default_rng(0).standard_normal((1, sample.width), np.float32)
    shares, out = np.ones((1, sample.routed), np.float32), np.empty_like(x)

    def compute() -> int:
        cpu(layer, x, next(routes)[None], shares, out)
        return sample.routed * sample.packed.blob_bytes

    return compute


@contextmanager
def _disk_reads(file: File, size: int) -> Iterator[Transfer]:
    """Of an expert's size, from anywhere in the file, and past the page cache."""
    size, random = min(size, file.size), np.random.default_rng(0)

    def read(offset: int) -> int:
        with uncached_reads():
            return file.read(offset, size).nbytes

    with ThreadPoolExecutor(_READERS) as readers:
        yield lambda: sum(readers.map(read, random.integers(file.size - size + 1, size=2 * _READERS).tolist()))


def _largest_file(path: Path) -> Path:
    return max(path.glob("*.safetensors"), key=lambda each: each.stat().st_size) if path.is_dir() else path


@contextmanager
def _trial_file() -> Iterator[Path]:
    """On the disk that downloads go to; the temporary folder is often in RAM. Random bytes cannot be compressed."""
    folder = download_folder()
    with ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".stoker-bench-"))
            file.write(np.random.default_rng(0).bytes(_TRIAL_FILE_BYTES))
            file.flush()
            os.fsync(file.fileno())
        except OSError as error:
            raise ConfigError(f"cannot write a trial file in {folder}: {error.strerror}; give --model") from None
        yield Path(file.name)
