"""Which levels of reasoning effort a template knows.

That it renders a value proves nothing: many take any word that they do not know for their default.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from stoker.chat.conversation import EFFORTS, Effort

_VARIABLES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_OFF = ("none", "no_think", "off")
_USUAL = ("low", "medium", "high")
_UNKNOWN = "zeffort"


@dataclass(frozen=True)
class Efforts:
    """`off` is the template's word for no reasoning. Unless they are `graded`, all `levels` give one prompt."""

    variable: str = ""
    levels: tuple[Effort, ...] = ()
    graded: bool = False
    off: str | None = None
    off_by_default: bool = False

    def variables(self, thinking: bool | None, effort: Effort | None) -> dict[str, str]:
        """Empty where the template's default is to stand."""
        if thinking is False:
            word = self.off or next(iter(self.levels), None)
        elif effort or (thinking and self.off_by_default):
            wanted = EFFORTS.index(effort or "medium")
            word = min(reversed(self.levels), key=lambda each: abs(EFFORTS.index(each) - wanted), default=None)
        else:
            word = None
        return {self.variable: word} if word else {}


def probe_efforts(source: str, prompt: Callable[..., str]) -> Efforts:
    """`prompt` renders a question with the variables that it is given. It is empty if the template refuses."""
    found = (_probe(variable, source, prompt) for variable in _VARIABLES if variable in source)
    return next((each for each in found if each.levels or each.off), Efforts())


def _probe(variable: str, source: str, prompt: Callable[..., str]) -> Efforts:
    texts = {word: text for word in (*_OFF, *EFFORTS) if (text := prompt(**{variable: word}))}
    fallback = prompt(**{variable: _UNKNOWN})
    if _UNKNOWN in fallback.lower():  # it prints whatever it is given
        known = {word for word in texts if word in _USUAL or f"'{word}'" in source or f'"{word}"' in source}
    else:
        known = {word for word, text in texts.items() if text != fallback}
        if known and (others := texts.keys() - known):
            # The default is a level too. The prompt may name it; otherwise it stands for the usual ones that are left.
            named = {word for word in others if _count(word, fallback) > min(_count(word, texts[k]) for k in known)}
            known |= named or others & {*_USUAL}
    off = next((word for word in _OFF if word in known), None)
    levels = tuple(each for each in EFFORTS if each in known)
    graded = len({texts[each] for each in levels}) > 1
    return Efforts(variable, levels, graded, off, off is not None and prompt() in (texts[off], ""))


def _count(word: str, text: str) -> int:
    return len(re.findall(rf"\b{word}", text, re.IGNORECASE))
