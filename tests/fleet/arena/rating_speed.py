"""Times a leaderboard of 100,000 battles, from the database to its rows: python -m tests.fleet.arena.rating_speed"""

import tempfile
import time

import numpy as np

from stoker.fleet import store
from stoker.fleet.arena.arena import Arena
from stoker.fleet.arena.ratings import POINTS, win_chance
from tests.fleet.rig import add_deployed, bare_fleet

MODELS, BATTLES = 200, 100_000


def main():
    random = np.random.default_rng(0)
    truth, a = random.normal(0, 0.5, MODELS), random.integers(MODELS, size=BATTLES)
    b = (a + random.integers(1, MODELS, size=BATTLES)) % MODELS
    wins, lengths = random.random(BATTLES) < win_chance(truth[a] - truth[b]), random.integers(300, size=(BATTLES, 2))
    with tempfile.TemporaryDirectory() as home, bare_fleet(home) as fleet:
        names = [add_deployed(fleet, f"model-{each}") for each in range(MODELS)]
        rows = [
            {"id": f"{n:032x}", "source": "human", "issued_at": n, "voted_at": n, "score_a": float(wins[n])}
            | {"submission_a": names[a[n]], "length_a": length_a, "reply_a": "a" * length_a}
            | {"submission_b": names[b[n]], "length_b": length_b, "reply_b": "b" * length_b}
            for n, (length_a, length_b) in enumerate(lengths.tolist())
        ]
        with fleet.store.engine.begin() as connection:
            connection.execute(store.battles.insert(), rows)
        began = time.perf_counter()
        table = Arena(fleet, None).leaderboard.table("human")
        seconds = time.perf_counter() - began
    known = dict(zip(names, 1000 + POINTS * (truth - truth[[*a, *b]].mean()), strict=True))
    covered = sum(
        row["rating_low"] <= known[row["submission_id"]] <= row["rating_high"] for row in table["submissions"]
    )
    print(f"{table['num_battles']:,} battles of {MODELS} models rated in {seconds:.2f} s; {covered} intervals cover")


if __name__ == "__main__":
    main()
