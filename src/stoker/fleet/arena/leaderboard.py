"""Each submission's standing, with Chaiverse's field names."""

import threading
import time
from typing import Any, NamedTuple, Self

import numpy as np

from stoker.config import FleetConfig
from stoker.fleet.arena.battles import LABELS, Battles, Source, Tally
from stoker.fleet.arena.ratings import Outcomes, Ratings, rate
from stoker.fleet.fleet import Fleet
from stoker.fleet.release import Release

Row = dict[str, Any]

_RATINGS = ("rating", "length_controlled_rating")
_UNRATED: Row = {
    **dict.fromkeys(f"{name}{end}" for name in _RATINGS for end in ("", "_low", "_high")),
    **dict.fromkeys(("rank_best", "rank_worst", "rating_group", "celo_rating", "win_ratio")),
    **dict.fromkeys(("num_battles", "num_wins", "num_ties"), 0),
}
STANDING_FIELDS = (*_UNRATED, "ineligible_reason")
_NAMING = ("submission_id", "status", "model_name", "model_repo")
_DETAILS = (
    *("family_friendly_score", "family_friendly_standard_error", "throughput_3p7s", "model_group"),
    *("model_architecture", "model_num_parameters", "model_size", "best_of", "max_input_tokens", "max_output_tokens"),
    *("reward_model", "timestamp", "us_pacific_date", "aliases"),
)
COLUMNS = (*_NAMING, *STANDING_FIELDS, *_DETAILS, "source", "self_judged", "ready", "outage")

# Chaiverse's policy. It is only reported: no submission is left out for it.
_ELIGIBLE_BATTLES, _ELIGIBLE_OUTPUT_TOKENS = 5000, 64
# A fit is kept until the votes have grown by this share, or new ones have waited this long.
_STALE_SHARE, _STALE_SECONDS = 0.001, 5.0


class Standings(NamedTuple):
    """What one tally's votes say. `rows` has the submissions that have fought."""

    ratings: Ratings
    rows: dict[str, Row]
    battles: int

    @classmethod
    def of(cls, outcomes: Outcomes, config: FleetConfig) -> Self:
        plain, score = rate(outcomes), outcomes.score
        columns: dict[str, Any] = {}
        for name, ratings in zip(_RATINGS, (plain, rate(outcomes, control_length=True)), strict=True):
            points, width = ratings.on_scale(config.anchor, config.anchor_rating)
            for end, values in (("", points), ("_low", points - width), ("_high", points + width)):
                columns[name + end] = values.round(2)
        columns["rank_best"], columns["rank_worst"] = plain.rank_ranges()
        columns["rating_group"] = plain.groups
        won, tied, lost = (np.equal(score, each).astype(np.float64) for each in (1, 0.5, 0))
        counts = {"battles": plain.battles, "wins": outcomes.totals(won, lost), "ties": outcomes.totals(tied, tied)}
        columns |= {f"num_{name}": values.astype(int) for name, values in counts.items()}
        rows = {}
        for place, name in enumerate(outcomes.names):
            row = rows[name] = _UNRATED | {column: values[place].item() for column, values in columns.items()}
            row["win_ratio"] = (row["num_wins"] + row["num_ties"] / 2) / row["num_battles"]
            if row["num_battles"] >= config.min_battles:
                row["celo_rating"] = min(max(row["rating"], 0.0), 9999.0)
        return cls(plain, rows, len(score))

    def of_release(self, release: Release) -> Row:
        row = self.rows.get(release.submission_id, _UNRATED)
        return row | {"ineligible_reason": _ineligible_reason(release, row["num_battles"])}


class _Fit(NamedTuple):
    standings: Standings
    counted: int
    time: float


class Leaderboard:
    """Its methods block."""

    def __init__(self, fleet: Fleet, battles: Battles) -> None:
        self._fleet, self._battles = fleet, battles
        self._fits: dict[Tally, _Fit] = {}
        self._fitting = threading.Lock()

    def standings(self, tally: Tally = "human") -> Standings:
        with self._fitting:
            fit, counted = self._fits.get(tally), self._battles.counted[tally]
            if fit is None or _is_stale(fit, counted - fit.counted):
                standings = Standings.of(self._battles.outcomes(tally), self._fleet.config)
                fit = self._fits[tally] = _Fit(standings, counted, time.monotonic())
            return fit.standings

    def standing(self, release: Release) -> Row:
        return self.standings().of_release(release)

    def table(self, source: Source) -> dict[str, Any]:
        """Best first within each group, and then those with no battle."""
        standings, anchor = self.standings(source), self._fleet.config.anchor
        records = (
            self._fleet.record(release) | standings.of_release(release) | {"source": LABELS[source]}
            for release in self._fleet.store.releases()
        )
        rows: list[Row] = [{name: record[name] for name in COLUMNS} for record in records]
        rows.sort(key=lambda row: (row["rating"] is None, row["rating_group"], -(row["rating"] or 0)))
        anchor = anchor if anchor in standings.rows else None
        return {"source": LABELS[source], "num_battles": standings.battles, "anchor": anchor, "submissions": rows}


def _is_stale(fit: _Fit, new_votes: int) -> bool:
    overdue = time.monotonic() - fit.time > _STALE_SECONDS
    return new_votes > (0 if overdue else _STALE_SHARE * fit.standings.battles)


def _ineligible_reason(release: Release, battles: int) -> str | None:
    if release.status not in ("deployed", "inactive", "torndown"):
        return f"status={release.status}"
    if release.submission.generation_params.max_output_tokens != _ELIGIBLE_OUTPUT_TOKENS:
        return f"max_output_tokens!={_ELIGIBLE_OUTPUT_TOKENS}"
    if release.status != "deployed" and battles < _ELIGIBLE_BATTLES:
        return f"num_battles<{_ELIGIBLE_BATTLES}"
    return None
