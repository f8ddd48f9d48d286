"""Plain tables and lists of numbers, for the benchmarks."""

from collections.abc import Sequence

from stoker.errors import ConfigError


def print_table(rows: Sequence[Sequence[str]], labels: int = 1) -> None:
    """The first `labels` columns are aligned left, and the others right. No cell is ever cut short."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def plain_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def whole_numbers(flag: str, text: str, least: int, most: int) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and least <= int(part) <= most for part in parts):
        raise ConfigError(f"{flag} takes whole numbers from {least} to {most} with commas between, not {text!r}")
    return sorted(set(map(int, parts)))
