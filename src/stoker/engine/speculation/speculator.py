"""Decides, step by step, how many guesses are worth checking.

A token's draw depends only on its logits and its position, so the model is sampled at each guessed position as usual,
and a guess is right if it equals the draw. Guesses change the speed and nothing else.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import itemgetter, mul

from stoker.engine.speculation.drafter import Drafter, StepCosts
from stoker.engine.task import ChoiceState

_MARGIN = 1.05  # the least expected speed-up that is worth a try
_PLANNING_SHARE = 0.01  # of the time, at most, while planning comes to nothing
_LONGEST_REST = 16  # steps


class Speculator:
    def __init__(self, drafters: Sequence[Drafter], most: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._drafters, self._most, self._clock = drafters, most, clock
        self._costs: dict[int, StepCosts] = {}
        self._rest = 0

    def draft(self, choices: list[ChoiceState], room: int, timed: bool) -> dict[ChoiceState, list[int]]:
        """Guesses for those that decode in a step, no more than `room` in all.

        A step with prefill is not `timed`. It is longer, and a guess no dearer, so what pays elsewhere pays there.
        """
        costs = self._costs.get(len(choices))
        if self._rest or not costs or (timed and costs.stale) or room < 1:
            self._rest = max(0, self._rest - 1)
            return {}
        began = self._clock()
        plans = [(*self._plan(drafter, choices, room, costs), drafter) for drafter in self._drafters]
        gain, counts, drafter = max(plans, key=itemgetter(0))
        if gain > _MARGIN:
            return drafter.draft(counts)
        self._rest = min(_LONGEST_REST, int((self._clock() - began) / (_PLANNING_SHARE * costs.plain.value)))
        return {}

    def record(self, choices: list[ChoiceState], guesses: int, seconds: float) -> None:
        """Takes the time of each step that `draft` was told would be timed."""
        if seconds <= 0:
            return
        count = len(choices)
        (self._costs.get(count) or self._costs.setdefault(count, StepCosts(count))).record(guesses, seconds)
        if not guesses:
            for drafter in self._drafters:
                drafter.passed_over(choices, seconds)

    def forget(self, choice: ChoiceState) -> None:
        for costs in self._costs.values():  # the next sequence may be far longer or shorter
            costs.plain.samples.clear()
        for drafter in self._drafters:
            drafter.forget(choice)

    def flush_cache(self) -> None:
        for drafter in self._drafters:
            drafter.flush_cache()

    def _plan(
        self, drafter: Drafter, choices: list[ChoiceState], room: int, costs: StepCosts
    ) -> tuple[float, Counter[ChoiceState]]:
        """The best expected speed-up, from the likeliest guesses of all sequences, and how many each then makes."""
        guesses = []
        for choice in choices:
            most = min(self._most, choice.task.max_tokens - choice.generated - 1)
            chances = accumulate(drafter.chances(choice, most), mul)
            guesses += [(chance, depth, choice) for depth, chance in enumerate(chances, 1)]
        if not guesses:
            return 1.0, Counter()
        guesses.sort(key=itemgetter(0), reverse=True)
        round_seconds = drafter.round_seconds([choice for _, depth, choice in guesses if depth == 1])
        best, taken, tokens, rounds = 1.0, 0, float(len(choices)), 0
        for count, (chance, depth, _) in enumerate(guesses[:room], 1):
            tokens, rounds = tokens + chance, 1 if drafter.one_pass else max(rounds, depth)
            gain = tokens / len(choices) * costs.plain.value / (costs.seconds(count) + rounds * round_seconds)
            if gain > best:
                best, taken = gain, count
        return best, Counter(choice for _, _, choice in guesses[:taken])
