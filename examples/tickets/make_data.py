"""Generates labelled support tickets for plan.toml, from templates: `python make_data.py`."""

import itertools
import json
import random
from pathlib import Path

THINGS = ["order", "parcel", "new lamp", "refund", "app", "repair", "help desk", "delivery"]
VERDICTS = {
    True: ["great", "perfect", "wonderful, thanks", "excellent", "very good", "lovely"],
    False: ["awful", "terrible", "a disgrace, sadly", "useless", "very bad", "a mess"],
}
OPENINGS = ["The", "Hello. The"]
LINES_FOR_A_LABEL = {"train": 32, "dev": 16, "test": 24}


def main() -> None:
    rng = random.Random(0)
    splits: dict[str, list[str]] = {name: [] for name in LINES_FOR_A_LABEL}
    for label, verdicts in VERDICTS.items():
        texts = ["{} {} was {}.".format(*parts) for parts in itertools.product(OPENINGS, THINGS, verdicts)]
        rng.shuffle(texts)
        questions = {"happy": {"type": "noul", "instructions": "Is the customer happy?", "label": label}}
        for name, count in LINES_FOR_A_LABEL.items():
            splits[name] += [json.dumps({"state": texts.pop(), "questions": questions}) for _ in range(count)]
    folder = Path(__file__).parent / "data"
    folder.mkdir(exist_ok=True)
    for name, lines in splits.items():
        rng.shuffle(lines)
        (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n")
        print(f"Wrote {len(lines)} lines to {folder / name}.jsonl")


if __name__ == "__main__":
    main()
