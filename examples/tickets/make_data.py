"""Generates labelled support tickets for plan.toml, from templates: `python make_data.py`."""

import itertools
import json
import random
from pathlib import Path

PROBLEMS = {
    "billing": (
        ["I was charged twice for", "Please refund", "Send me an invoice for", "I paid too much for"],
        ["my order", "last month", "the yearly plan", "the upgrade", "my subscription"],
    ),
    "delivery": (
        ["I am still waiting for", "The courier lost", "Nobody has delivered", "Help me track"],
        ["my order", "the parcel", "my new lamp", "the second box", "the replacement"],
    ),
    "login": (
        ["I forgot the password to", "I am locked out of", "I cannot sign in to", "My code does not open"],
        ["my account", "the app", "your website", "my profile", "my subscription"],
    ),
}
OPENINGS = ["", "Hello. ", "Urgent: ", "Sorry, but: "]
LINES_FOR_A_TEAM = {"train": 32, "dev": 12, "test": 20}


def main() -> None:
    rng = random.Random(0)
    splits: dict[str, list[str]] = {name: [] for name in LINES_FOR_A_TEAM}
    for team, (starts, things) in PROBLEMS.items():
        texts = [f"{opening}{start} {thing}." for opening, start, thing in itertools.product(OPENINGS, starts, things)]
        rng.shuffle(texts)
        question = {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(PROBLEMS), "label": team}
        for name, count in LINES_FOR_A_TEAM.items():
            splits[name] += [json.dumps({"state": texts.pop(), "questions": {"team": question}}) for _ in range(count)]
    folder = Path(__file__).parent / "data"
    folder.mkdir(exist_ok=True)
    for name, lines in splits.items():
        rng.shuffle(lines)
        (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
        print(f"Wrote {len(lines)} lines to {folder / name}.jsonl")


if __name__ == "__main__":
    main()
