"""The grammar of a JSON number within bounds."""

import json
import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from stoker.engine.grammar.lark import Lark
from stoker.engine.grammar.schema import Schema

_DIGITS = r"(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
_DECADES = range(-324, 309)  # of a double
_MOST_PLACES = 10  # of a step that llguidance can hold
_EXACT = 2**53 - 1  # llguidance reads every number as a double


class _Bound(NamedTuple):
    value: Decimal
    excluded: bool = False

    def scaled(self, exponent: int) -> "_Bound":
        return _Bound(self.value.scaleb(-exponent), self.excluded)

    def negated(self) -> "_Bound":
        return _Bound(self.value.copy_negate(), self.excluded)


def number(lark: Lark, nodes: Sequence[Schema], *, whole: bool) -> str | None:
    """None if no number is within the bounds of all `nodes`. An integer has no point or exponent, for typed clients."""
    low = _tightest(nodes, "minimum", "exclusiveMinimum", 1)
    high = _tightest(nodes, "maximum", "exclusiveMaximum", -1).negated()
    if whole:
        low, high = _whole(low), _whole(high.negated()).negated()
    if _is_empty(low, high):
        return None
    steps = [Fraction(repr(node["multipleOf"])) for node in nodes if "multipleOf" in node]
    if steps and (stepped := _multiples(lark, low, high, _common_multiple(*steps), whole)):
        return stepped
    if not whole and low.value.is_infinite() and high.value.is_infinite():
        return lark.terminal(f"/-?{_DIGITS}{_FRACTION}/ {_exponents(lark, _DECADES[0], _DECADES[-1])}?")
    options = []
    for sign, least, most in (("", low, high), ("-", high.negated(), low.negated())):
        least = max(least, _Bound(Decimal(0), bool(sign) and (whole or most.value == 0)))
        if not _is_empty(least, most):
            options.append(_decimals(lark, sign, least, most, "" if whole else _FRACTION))
            options += () if whole else _scientific(lark, sign, least, most)
    return lark.either(options)


def constant(value: float) -> str:
    """A regular expression for the usual spellings of one number."""
    whole, _, fraction = f"{Decimal(repr(value)):f}".partition(".")
    fraction = fraction.rstrip("0")
    plain = rf"{whole}\.{fraction}0{{0,2}}" if fraction else whole + r"(?:\.0)?" * isinstance(value, float)
    return plain + "|" + json.dumps(value).replace(".", r"\.").replace("+", r"\+")


def _tightest(nodes: Sequence[Schema], inclusive: str, exclusive: str, inwards: int) -> _Bound:
    """As a lower bound."""
    keys = inclusive, exclusive
    given = [
        _Bound(Decimal(repr(node[key] * inwards)), key == exclusive) for node in nodes for key in keys if key in node
    ]
    return max(given, default=_Bound(Decimal("-Infinity")))


def _whole(low: _Bound) -> _Bound:
    if low.value.is_infinite():
        return low
    return _Bound(Decimal(math.floor(low.value) + 1 if low.excluded else math.ceil(low.value)))


def _is_empty(low: _Bound, high: _Bound) -> bool:
    return low.value > high.value or (low.value == high.value and (low.excluded or high.excluded))


def _common_multiple(*steps: Fraction) -> Fraction:
    return Fraction(math.lcm(*(each.numerator for each in steps)), math.gcd(*(each.denominator for each in steps)))


def _multiples(lark: Lark, low: _Bound, high: _Bound, step: Fraction, whole: bool) -> str | None:
    """llguidance's own grammar, or None if it can make none."""
    from llguidance import LLMatcher

    if step > _EXACT:
        return None
    # It wants as many decimals as the step has, so 0.5 is no multiple of 0.25. Each shorter spelling gets its own step.
    places = () if whole else range(1, _MOST_PLACES)
    steps = dict.fromkeys((step, *(_common_multiple(step, Fraction(1, 10**each)) for each in places)))
    leaf: Schema = {"type": "integer" if whole else "number", "anyOf": [{"multipleOf": float(each)} for each in steps]}
    for bound, inclusive, exclusive in ((low, "minimum", "exclusiveMinimum"), (high, "maximum", "exclusiveMaximum")):
        if bound.value.is_finite():
            leaf[exclusive if bound.excluded else inclusive] = max(-_EXACT, min(float(bound.value), _EXACT))
    body = "%json " + json.dumps(leaf | {"x-guidance": {"whitespace_flexible": False}})
    if not lark.has(body) and LLMatcher.validate_grammar(f"start: {body}"):
        return None
    return lark.rule(body) + ' ".0"?' * (not whole and step.denominator == 1)


def _decimals(lark: Lark, sign: str, least: _Bound, most: _Bound, fraction: str) -> str:
    """Without an exponent. The bounds are on the size."""
    terms = [f"/{sign}{_DIGITS}{fraction}/"]
    if least.value or least.excluded:
        terms.append(f"/{sign}(?:{_from(least)})/")
    if most.value.is_finite():
        terms.append(f"~/{sign}(?:{_from(_Bound(most.value, not most.excluded))})/")
    return lark.terminal(" & ".join(terms))


def _from(bound: _Bound) -> str:
    """Decimals from the bound up: those with more digits, those larger at some digit, and those that start with it."""
    whole, _, fraction = f"{bound.value.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    options = [f"[1-9][0-9]{{{len(whole)},}}{_FRACTION}"]
    for at, digit in enumerate(whole):
        if digit != "9":
            options.append(f"{whole[:at]}[{int(digit) + 1}-9][0-9]{{{len(whole) - at - 1}}}{_FRACTION}")
    options += [
        rf"{whole}\.{fraction[:at]}[{int(digit) + 1}-9][0-9]*" for at, digit in enumerate(fraction) if digit != "9"
    ]
    if bound.excluded:
        return "|".join([*options, rf"{whole}\.{fraction}0*[1-9][0-9]*"])
    return "|".join([*options, rf"{whole}\.{fraction}[0-9]*" if fraction else whole + _FRACTION])


def _scientific(lark: Lark, sign: str, least: _Bound, most: _Bound) -> Iterator[str]:
    """One digit before the point. Only the first and the last decade limit the digits."""
    one, ten = _Bound(Decimal(1)), _Bound(Decimal(10), True)
    first = max(least.value.adjusted(), _DECADES[0]) if least.value else _DECADES[0]
    last = min(most.value.adjusted(), _DECADES[-1]) if most.value.is_finite() else _DECADES[-1]
    for decades in ([first], range(first + 1, last), [last]) if most.value and first <= last else ():
        if decades:
            low, high = max(least.scaled(decades[0]), one), most.scaled(decades[-1])
            if not _is_empty(low, high := high if high.value < 10 else ten):
                # One lexeme, or an alternative that takes any number would take the longer match from this one.
                digits = _decimals(lark, sign, low, high, _FRACTION)
                yield lark.terminal(f"{digits} {_exponents(lark, decades[0], decades[-1])}")


def _exponents(lark: Lark, first: int, last: int) -> str:
    options = []
    for sign, least, most in ((r"\+?", max(first, 0), last), ("-", max(-last, 1), -first)):
        if least <= most:
            digits = _decimals(lark, "", _Bound(Decimal(least)), _Bound(Decimal(most)), "")
            options.append(f"/[eE]{sign}0?/ {digits}")
    return lark.terminal(" | ".join(options))
