"""The operations that sharding adds to a rank's program."""

from dataclasses import dataclass

from stoker.graph.program import Columns, Op


@dataclass(frozen=True, eq=False)
class AllReduce(Op):
    """The sum of its input over all ranks. Nothing else reads that input afterwards."""


@dataclass(frozen=True, eq=False)
class Spread(Op):
    """Puts input column i at `places[i]`, and zeros elsewhere."""

    places: Columns


@dataclass(frozen=True, eq=False)
class OwnRoutes(Op):
    """Numbers the chosen experts from the start of `experts`. Any other becomes -1, which adds nothing."""

    experts: range
