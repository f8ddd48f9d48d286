"""Layers of random experts behind the tiers, with no model around them, and a simulated link."""

from dataclasses import dataclass

import numpy as np
import torch

from stoker import _native
from stoker.backends.cpu.threads import shared_pool
from stoker.backends.experts.link import DeviceLink
from stoker.backends.experts.tiers import ExpertTiers
from stoker.backends.torch.reference import ReferenceKernels
from stoker.checkpoint.weight import Weight
from stoker.config import Config
from stoker.graph.ops.experts import Experts
from stoker.graph.program import Gating, Projection, Value
from stoker.llm.bundle import open_program
from stoker.planning.experts import ExpertSizes
from stoker.planning.plan import ExpertPlan

WIDTH = 32


def sizes_of(model, **settings):
    return ExpertSizes.of(open_program(Config(model=str(model), **settings))[1].body)


def random_layers(layers, experts, routed, inners=(32,)):
    rng = np.random.default_rng(0)

    def layer(inner):
        shapes = [(inner, WIDTH), (inner, WIDTH), (WIDTH, inner)] * experts
        parts = tuple(Projection("part", Weight.from_floats("part", rng.normal(0, 0.2, shape))) for shape in shapes)
        return Experts((Value(WIDTH), Value(2 * routed)), (Value(WIDTH),), parts, Gating(), False)

    return [layer(inners[index % len(inners)]) for index in range(layers)]


def open_tiers(ops, strategy, slots, link=None, kernels=None, **plan):
    """The tiers, and each layer's `RoutedExperts`."""
    sizes = ExpertSizes.of(ops)
    budget = {"cpu": sizes.staging_bytes + slots * sizes.slot_bytes}
    plan = ExpertPlan(strategy, device_bytes=budget, **{"pinned_bytes": sizes.total_bytes} | plan)
    tiers = ExpertTiers(
        plan, ops, shared_pool(1), _native.instruction_sets()[0], 512, lambda *_: link or DeviceLink("cpu")
    )
    layers = [tiers.routed(op, "cpu", kernels or ReferenceKernels()) for op in ops]
    tiers.load()
    return tiers, layers


def routes(steps, layers, experts, routed, seed=0):
    """[step, layer, routed]. Some experts are favourites, favourites drift, and a step resembles the one before."""
    rng = np.random.default_rng(seed)
    favour, mood, chosen = rng.normal(size=(layers, experts)), 0, []
    for _ in range(steps):
        favour = 0.995 * favour + 0.1 * rng.normal(size=favour.shape)
        mood = 0.4 * mood + rng.normal(size=favour.shape)
        chosen.append(np.argsort(favour + mood)[:, -routed:])
    return np.array(chosen, np.int32)


@dataclass
class _Point:
    time: float
    copies: tuple = ()


class SimulatedLink(DeviceLink):
    """Virtual clocks for the host and two streams. It is also the device's kernels and the CPU's, which only take time.

    Times are seconds for one expert, each off by a random factor. While nothing adapts, `copy` may be an array, which
    simulates several links in one run.
    """

    capturable = False

    def __init__(self, copy, cpu, *, compute=10e-6, wake=30e-6, noise=0.2):
        super().__init__("cpu")
        self.copy_time, self.cpu_time, self.compute_time, self.wake_time = copy, cpu, compute, wake
        self.host = self.stream = self.side = 0.0
        self.copied = self.computed = self.waits = 0
        self._rng, self._noise, self._last_read = np.random.default_rng(1), noise, {}
        self.gather = self._gather

    def _about(self, seconds):
        pause = 10 if self._noise and self._rng.random() < 0.005 else 1
        return seconds * pause * self._rng.lognormal(0, self._noise)

    def run(self, seconds):
        self.stream = np.maximum(self.stream, self.host) + self._about(seconds)

    def experts(self, x, slots, shares, weights, *_):
        used = set(slots.flatten().tolist()) - {-1}
        self.run(len(used) * self.compute_time)
        self._last_read |= {weights.blobs[slot].data_ptr(): self.stream for slot in used}
        return torch.zeros_like(x)

    def on_cpu(self, layer, x, chosen, shares, out):
        uses = chosen[chosen >= 0]
        experts = len(set(uses.tolist()))
        self.computed += experts
        self.host = self.host + self._about(self.wake_time + (experts + (len(uses) - experts) / 4) * self.cpu_time)

    def _gather(self, source, moves, most, blobs):
        moved = int((moves[1, :most] >= 0).sum())
        self.copied += moved
        self.run(moved * self.copy_time)

    def now(self):
        return self.host

    def mark(self):
        return _Point(np.maximum(self.stream, self.host))

    def send(self, copies, after):
        start = max(self.side, self.host, after.time)
        assert all(self._last_read.get(target.data_ptr(), 0) <= start for target, _ in copies), "overwritten in use"
        self.copied += len(copies)
        self.side = start + self._about(len(copies) * self.copy_time)
        return _Point(self.side, copies)

    def download(self, copies):
        return _Point(self.mark().time, super().download(copies).copies)

    def device_waits(self, mark):
        super().device_waits(mark)
        self.stream = np.maximum(self.stream, mark.time)

    def host_waits(self, mark):
        super().host_waits(mark)
        self.host, self.waits = np.maximum(self.host, mark.time), self.waits + 1

    def seconds(self, start, end):
        return end.time - start.time if end.time <= self.host else None


class Simulation:
    def __init__(self, link, strategy, *, layers=4, experts=32, routed=8, slots=40, **plan):
        self.link, self.shape = link, (layers, experts, routed)
        self.tiers, self._layers = open_tiers(random_layers(*self.shape), strategy, slots, link, link, **plan)
        for layer in self.tiers.devices["cpu"].layers:
            layer._cpu = link.on_cpu

    @torch.inference_mode()
    def step(self, chosen, decoding=True):
        """`chosen` is [row, layer, routed]. Returns the simulated seconds."""
        link, began = self.link, self.link.host
        self.tiers.begin_step(len(chosen), decoding)
        x, shares = torch.zeros(len(chosen), WIDTH), torch.zeros(len(chosen), self.shape[2])
        for index, layer in enumerate(self._layers):
            link.run(50e-6)  # attention
            layer(x, torch.tensor(chosen[:, index]), shares)
        link.host = np.maximum(link.host, link.stream)
        self.tiers.end_step()
        return link.host - began

    def decode(self, trace):
        return np.array([self.step(chosen[None]) for chosen in trace])
