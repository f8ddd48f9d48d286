"""Which values of `reasoning_effort` a template knows.

That it renders a value proves nothing: many take any word that they do not know for their default.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from stoker.chat.conversation import EFFORTS, Effort

_OFF = ("none", "no_think", "off")
_USUAL = ("low", "medium", "high")
_UNKNOWN = "zeffort"


@dataclass(frozen=True)
class Efforts:
    """`off` is the template's word for no reasoning."""

    levels: tuple[Effort, ...] = ()
    off: str | None = None
    off_by_default: bool = False

    def choose(self, thinking: bool | None, effort: Effort | None) -> str | None:
        """None leaves it to the template."""
        if thinking is False:
            return self.off or next(iter(self.levels), None)
        effort = effort or ("medium" if thinking and self.off_by_default else None)
        if not effort:
            return None
        wanted = EFFORTS.index(effort)
        return min(reversed(self.levels), key=lambda each: abs(EFFORTS.index(each) - wanted), default=None)


def probe_efforts(source: str, prompt: Callable[[str | None], str]) -> Efforts:
    """`prompt` renders a question at an effort, or with none given. It is empty if the template refuses."""
    if "reasoning_effort" not in source:
        return Efforts()
    texts = {word: text for word in (*_OFF, *EFFORTS) if (text := prompt(word))}
    fallback = prompt(_UNKNOWN)
    quoted = {word for word in texts if f"'{word}'" in source or f'"{word}"' in source}
    if _UNKNOWN in fallback.lower():  # it prints whatever it is given
        known = texts.keys() & {*_USUAL, *quoted}
    else:
        known = {word for word, text in texts.items() if text != fallback}
        if known and (others := texts.keys() - known):
            # The default is a level too. The prompt may name it; otherwise it stands for the usual ones that are left.
            named = {word for word in others if _count(word, fallback) > min(_count(word, texts[k]) for k in known)}
            known |= named or others & {*_USUAL}
    off = next((word for word in _OFF if word in known), None)
    levels = tuple(each for each in EFFORTS if each in known)
    return Efforts(levels, off, off is not None and prompt(None) in (texts[off], ""))


def _count(word: str, text: str) -> int:
    return len(re.findall(rf"\b{word}", text, re.IGNORECASE))
