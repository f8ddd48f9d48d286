"""LaTeX as MathML, which browsers draw. It is sent as a tree, since the page may parse no markup."""

import html
import re
from xml.etree.ElementTree import Element, ParseError, fromstring

import msgspec

from stoker.errors import RequestError
from stoker.server.http.bodies import Json, convert
from stoker.server.protocol import Call

_MOST_FORMULAS, _LONGEST, _DEEPEST = 64, 4000, 64
_DEFINITION = re.compile(r"\\((re)?newcommand|providecommand|[gex]?def|let)(?![a-zA-Z])")  # a few can fill the memory
_HTML_ENTITY = re.compile(r"&(?!(amp|lt|gt|quot);)\w+;")  # such as &ApplyFunction;, which XML lacks
_Tree = tuple[str, dict[str, str], list["_Tree | str"]]  # a tag, its attributes and its children


class _Formula(msgspec.Struct):
    latex: str
    display: bool = False


class _Formulas(msgspec.Struct):
    formulas: list[_Formula]


def draw_formulas(call: Call) -> Json:
    """One that cannot be drawn gives null, and the page shows its source."""
    formulas = convert(call.body, _Formulas).formulas
    if len(formulas) > _MOST_FORMULAS:
        raise RequestError(f"formulas takes at most {_MOST_FORMULAS}", "formulas")
    return {"formulas": [as_mathml(each.latex, each.display) for each in formulas]}


def as_mathml(latex: str, display: bool) -> _Tree | None:
    from math_core import LatexError, LatexToMathML

    if len(latex) > _LONGEST or _DEFINITION.search(latex):
        return None
    converter = LatexToMathML(allow_unreliable_rendering=True, fancy_error=False)
    try:
        markup = converter.convert_with_local_state(latex, displaystyle=display)
        return _tree(fromstring(_HTML_ENTITY.sub(lambda found: html.unescape(found[0]), markup)), _DEEPEST)
    except (LatexError, ParseError, RecursionError):
        return None


def _tree(element: Element, depth: int) -> _Tree:
    if not depth:
        raise RecursionError
    children: list[_Tree | str] = [element.text or ""]
    for child in element:
        children += _tree(child, depth - 1), child.tail or ""
    attributes = {name: value for name, value in element.items() if name not in ("id", "href")}
    return element.tag if element.tag.startswith("m") else "mrow", attributes, [each for each in children if each]
