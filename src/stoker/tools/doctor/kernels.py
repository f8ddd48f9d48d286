"""Each kernel on the device, against its reference."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from stoker import _native
from stoker.backends.cpu.runner import Sampler
from stoker.backends.cpu.threads import shared_pool
from stoker.backends.experts.check import check_cache_kernels
from stoker.backends.experts.link import open_link
from stoker.backends.runner import History, Penalties, Readout, Sampling
from stoker.backends.staged import kernels_for
from stoker.backends.torch.device import Device
from stoker.backends.torch.kernels import Kernels
from stoker.backends.torch.sampling import DeviceSampler
from stoker.backends.torch.triton.check import TOLERANCES, case_names, check_kernels
from stoker.errors import EngineError
from stoker.tools.doctor.apart import failure
from stoker.tools.doctor.finding import Finding, Status, verdict
from stoker.tools.doctor.trial import Trial

_TOPIC = "Kernels"
_VOCABULARY = 5003


def check_share(trial: Trial, share: int, shares: int) -> Iterator[Finding]:
    """One of `shares` parts of the cases. The first also has the sampler and the expert cache."""
    device, dtype = Device(trial.device), getattr(torch, trial.dtype)
    kernels, tolerance = kernels_for(device, dtype), TOLERANCES[dtype]
    names = [*(case_names(large=True) if trial.gpu else ()), *case_names()][share::shares]
    passed = []
    for name in names:
        try:
            with device.at_work():
                error = check_kernels(kernels, device.place, dtype, name)[name]
        except Exception as problem:
            yield failure(_TOPIC, problem, name)
            if isinstance(problem, EngineError):
                return
            continue
        if error <= tolerance:
            passed.append(error)
        else:
            yield verdict(_TOPIC, name, error, tolerance)
    if passed:
        kind = "Triton's" if kernels.capturable else "the plain"
        what = f"{len(passed)} of {len(names)} cases pass on {kind} kernels in {trial.dtype}"
        yield verdict(_TOPIC, what, max(passed), tolerance)
    if share == 0:
        with device.at_work():
            yield verdict(_TOPIC, "sampling, against the CPU's", _sampling_error(device, kernels), 1e-4)
            wrong = check_cache_kernels(open_link(trial.device, kernels.capturable))
        text = f"the expert cache's lookup and gather: {wrong or 'the same as their references'}"
        yield Finding(_TOPIC, text, Status.FAILED if wrong else Status.OK)


def _sampling_error(device: Device, kernels: Kernels) -> float:
    """Of logprobs; infinite if another token is drawn."""
    random = np.random.default_rng(0)
    filters = [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 20, 1, 0), (1, 0, 0.8, 0), (1.2, 0, 1, 0.05), (1, 40, 0.9, 0.01)]
    allowed = random.integers(-(2**31), 2**31, -(-_VOCABULARY // 32), np.int32)
    penalties = Penalties(0.5, 0.25, 1.3, History(np.arange(0, 900, 2, dtype=np.int32), [5, 7, 5]))
    extras = [(None, None, None), ({3: 9.0}, penalties, allowed)]
    readouts = [Readout(0, Sampling(*each, random.random()), 3, *extra) for each in filters for extra in extras]
    logits = 4 * random.standard_normal((len(readouts), _VOCABULARY), np.float32)
    sampler = DeviceSampler(device, kernels, _VOCABULARY, len(readouts), False)
    found = sampler.collect(sampler.launch(device.constant(logits), readouts, 3), readouts)()
    expected = Sampler(shared_pool(1), _native.instruction_sets()[0], False).read(logits, readouts)
    pairs = zip(found, expected, strict=True)
    return float(np.max([abs(a.logprob - b.logprob) if a.token == b.token else math.inf for a, b in pairs]))
