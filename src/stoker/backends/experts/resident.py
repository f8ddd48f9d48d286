"""Experts that never move."""

import numpy as np

from stoker.backends.cpu.packing import PackedExperts, Packer


class ResidentExperts:
    """Every expert of a layer, in memory for good."""

    def __init__(self, experts: PackedExperts, packer: Packer) -> None:
        self.blobs = packer.place_experts(experts)
        self.slots = np.arange(experts.count, dtype=np.int32)
