"""Where each layer's keys, values and recurrent state lie."""

from stoker import _native
from stoker.backends.runner import CacheLayout
from stoker.graph.program import Attention, CausalConv, DeltaRule, Op, Program
from stoker.system.memory import PAGE, SlotMemory, round_up


class CacheMap:
    """A page holds its tokens for every layer of its group, so it is copied or given back in one piece."""

    def __init__(self, program: Program, dtype: str = "f16") -> None:
        self.type = _native.CacheType[dtype]
        reaches = tuple(dict.fromkeys(op.reach for op in program.body if isinstance(op, Attention)))
        sizes = [0] * (len(reaches) + 1)
        self.places: dict[Op, tuple[int, int]] = {}  # pool and offset
        for op in program.body:
            if isinstance(op, Attention):
                pool, heads = reaches.index(op.reach), op.inputs[1].width // op.head_size
                size = heads * _native.head_page_bytes(op.head_size, self.type)
            elif isinstance(op, CausalConv | DeltaRule):
                pool, size = len(reaches), round_up(4 * op.state_floats, 64)
            else:
                continue
            self.places[op] = pool, sizes[pool]
            sizes[pool] += size
        *page_bytes, state_bytes = (round_up(size, PAGE) for size in sizes)
        self.layout = CacheLayout(_native.PAGE_TOKENS, reaches, tuple(page_bytes), state_bytes)

    def allocate(self, budget: int) -> list[SlotMemory]:
        """Any one pool may come to take the whole budget. Address space costs nothing."""
        return [SlotMemory(max(1, budget // size), size) for size in self.layout.slot_bytes]
