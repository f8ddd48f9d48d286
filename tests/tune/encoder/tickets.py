"""A table that a tiny random encoder can learn."""

import random

from tests.encoders import declare, save_embedder

WORDS = {"billing": "the", "delivery": "cat", "other": "!"}


def save_encoder(folder):
    save_embedder(folder)
    declare(folder, {"pooling_mode": "mean"}, "Normalize")
    return folder


def write_tickets(path, count, start=0, shuffled=False):
    teams = [list(WORDS)[index % 3] for index in range(start, start + count)]
    labels = random.Random(0).sample(teams, count) if shuffled else teams
    rows = (
        f"{index};{f'{WORDS[team]} ' * 8}{'? ' * 6 * (index % 2)}{index};{label};{('no', 'yes')[index % 2]}\n"
        for index, (team, label) in enumerate(zip(teams, labels, strict=True), start)
    )
    path.write_text("id;text;team;asks\n" + "".join(rows), "utf-8-sig")
    return path
