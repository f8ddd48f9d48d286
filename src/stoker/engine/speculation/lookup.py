"""Guesses that what followed the latest tokens last time will follow them again."""

from collections.abc import Mapping

from stoker.engine.speculation.drafter import Rate
from stoker.engine.task import ChoiceState

# The longer the match, the likelier it goes on. Matches are classed by bit length: 2-3, 4-7, 8-15, and longer.
_PRIORS = (0.3, 0.55, 0.75, 0.9)
_SHORTEST, _LONGEST = 2, 16
_CLASS = [max(0, length.bit_length() - 2) for length in range(_LONGEST + 1)]
_WORTH_GUESSING = 0.05


class _Trail:
    """A sequence as a string, a character to a token, since `rfind` needs no index and runs at C's speed.

    The last `matched` tokens also come just before `source`.
    """

    def __init__(self) -> None:
        self.text = ""
        self.source = self.matched = 0
        self.rates = [Rate() for _ in _PRIORS]

    def search(self) -> None:
        """Finds the latest of the longest matches."""
        text, length = self.text, _SHORTEST
        self.matched, end = 0, len(text) - 1
        while length <= _LONGEST and (start := text.rfind(text[-length:], 0, end)) >= 0:
            end = start + length
            while length < min(_LONGEST, end) and text[end - length - 1] == text[-length - 1]:
                length += 1
            self.source, self.matched = end, length
            length += 1


class Lookup:
    """Its guesses are scored whether or not they are used, so it learns for nothing when they would pay."""

    one_pass = True

    def __init__(self) -> None:
        self._trails: dict[ChoiceState, _Trail] = {}
        self._rates = [Rate() for _ in _PRIORS]

    def chances(self, choice: ChoiceState, most: int) -> list[float]:
        trail = self._follow(choice)
        if not trail.matched:
            return []
        rates = zip(trail.rates, self._rates, _PRIORS, strict=True)
        by_class = [own.given(shared.given(prior)) for own, shared, prior in rates]
        chances, total = [], 1.0
        for length in range(trail.matched, trail.matched + most):
            chance = by_class[_CLASS[min(length, _LONGEST)]]
            if (total := total * chance) < _WORTH_GUESSING:
                break
            chances.append(chance)
        return chances

    def round_seconds(self, choices: list[ChoiceState]) -> float:
        return 0.0

    def draft(self, counts: Mapping[ChoiceState, int]) -> dict[ChoiceState, list[int]]:
        drafts = {}
        for choice, count in counts.items():
            source = self._trails[choice].source
            following = choice.tokens[source : source + count]
            drafts[choice] = (following * count)[:count]  # a match that runs up to the end repeats itself
        return drafts

    def passed_over(self, choices: list[ChoiceState], seconds: float) -> None:
        pass

    def forget(self, choice: ChoiceState) -> None:
        self._trails.pop(choice, None)

    def flush_cache(self) -> None:
        pass

    def _follow(self, choice: ChoiceState) -> _Trail:
        trail = self._trails.get(choice) or self._trails.setdefault(choice, _Trail())
        tokens, known = choice.tokens, len(trail.text)
        trail.text += "".join([chr(max(0, token)) for token in tokens[known:]])  # media are negative
        while trail.matched and known < len(tokens):
            hit, kind = tokens[known] == tokens[trail.source], _CLASS[trail.matched]
            trail.rates[kind].record(hit)
            self._rates[kind].record(hit)
            trail.matched = min(_LONGEST, trail.matched + 1) if hit else 0
            trail.source += 1
            known += 1
        if not trail.matched:
            trail.search()
        return trail
