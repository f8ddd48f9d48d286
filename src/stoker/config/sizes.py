"""Sizes in bytes, as people write them."""

import re

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgt])(ib?|b)?|b)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in "4096", "2GiB" or "2G" (powers of 1024), or "2GB" (powers of 1000)."""
    match = _SIZE.fullmatch(text.strip())
    if not match or ("." in text and not match[2]):
        raise ValueError(text)
    number, prefix, suffix = match.groups("")
    base = 1000 if suffix.lower() == "b" else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * base**power)


def format_size(size: int) -> str:
    """The shortest exact form."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % 2**power == 0:
            return f"{size >> power}{unit}"
    return str(size)
