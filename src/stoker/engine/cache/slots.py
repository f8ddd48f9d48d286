"""Who holds each page and each recurrent state, and how many bytes that comes to."""

from collections import Counter
from collections.abc import Callable

from stoker.backends.runner import CacheMemory

# Freed slots up to this size stay resident, since the next request would only fault them in again.
_WARM_BYTES = 16 << 20


class SlotPool:
    """A slot is in use while a sequence holds it, idle while only the prefix tree keeps it, and otherwise free."""

    def __init__(self, index: int, slot_bytes: int, memory: CacheMemory, capacity: int) -> None:
        self.slot_bytes, self.capacity = slot_bytes, capacity
        self.warm_slots = -(-_WARM_BYTES // slot_bytes)
        self.idle = 0
        self._index, self._memory = index, memory
        self._holders: dict[int, int] = {}
        self._kept: Counter[int] = Counter()
        self._warm: list[int] = []
        self._cold: list[int] = []
        self.on_idle: Callable[[int], None] = lambda slot: None
        self.before_free: Callable[[int], None] = lambda slot: None

    def __len__(self) -> int:
        """Slots that are not free."""
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.capacity - len(self._holders) + self.idle

    def in_use(self, slot: int) -> bool:
        return self._holders[slot] > 0

    def allocate(self) -> int:
        """A new number is used only when all lower ones are taken, so none reaches the capacity."""
        free = self._warm or self._cold
        slot = free.pop() if free else len(self._holders)
        self._holders[slot] = 1
        return slot

    def copy(self, source: int, target: int) -> None:
        self._memory.copy_slot(self._index, source, target)

    def hold(self, slot: int) -> int:
        self.idle -= self._holders[slot] == 0
        self._holders[slot] += 1
        return slot

    def release(self, slot: int) -> None:
        self._holders[slot] -= 1
        if self._holders[slot] == 0:
            self.idle += 1
            if self._kept[slot]:
                self.on_idle(slot)
            self._free_if_unwanted(slot)

    def keep(self, slot: int) -> int:
        self._kept[slot] += 1
        return slot

    def forget(self, slot: int) -> None:
        self._kept[slot] -= 1
        self._free_if_unwanted(slot)

    def _free_if_unwanted(self, slot: int) -> None:
        if self._holders[slot] or self._kept[slot]:
            return
        self.before_free(slot)
        del self._holders[slot]
        self.idle -= 1
        if len(self._warm) < self.warm_slots:
            self._warm.append(slot)
        else:
            self._memory.discard_slot(self._index, slot)
            self._cold.append(slot)
