import json

import pytest

from stoker.decisions.labelled import Gold, overlap, read_example, read_labelled, request_body
from stoker.errors import ConfigError

COLOUR = {"type": "choice", "instructions": "Which?", "criteria": {"red": None, "green": "like grass"}}
RAINING = {"type": "noul", "instructions": "Is it raining?"}
URGENCY = {"type": "score", "criteria": ["low", "middle", "high"]}


def record(question, state="Text", **fields):
    return {"state": state, "questions": {"q": question | fields}}


@pytest.mark.parametrize(
    ("line", "gold"),
    [
        (record(COLOUR, label="green"), Gold(1, (0, 1))),
        (record(RAINING, label=False), Gold(0, (1, 0))),
        (record(RAINING, label="Yes"), Gold(1, (0, 1))),
        (record(URGENCY, label=2.0), Gold(2, (0, 0, 1))),
        (record(URGENCY, target={"1": 3, "2": 1}), Gold(1, (0, 0.75, 0.25))),
        (record(RAINING, label=True, target={"false": 0.75, "true": 0.25}), Gold(1, (0.75, 0.25))),
        (
            record(COLOUR, label="red", chains=["So."]) | {"tier": "easy", "_meta": {}},
            Gold(0, (1, 0), ("So.",), "easy"),
        ),
    ],
)
def test_labels_and_targets(line, gold):
    assert read_example(1, line).golds == {"q": gold}


def test_a_request_carries_no_label_or_note():
    assert request_body(record(COLOUR, label="red", src="a") | {"id": 1, "src": "a"}) == record(COLOUR)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    line = json.dumps(record(COLOUR, "Zoë\u2028", label="red"), ensure_ascii=False)
    (path := tmp_path / "a.jsonl").write_text(f"{line}\r\n\r\n {line} ", encoding, newline="")
    assert [(each.line, each.request.state) for each in read_labelled(path)] == [(1, "Zoë\u2028"), (3, "Zoë\u2028")]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (record(COLOUR, label="Gren"), r"question 'q' has the unknown label 'Gren' \(did you mean 'green'\?\)"),
        (record(COLOUR), "question 'q' has no label"),
        (record(URGENCY, label=3), ".*a level from 0 to 2"),
        (record({"type": "score", "criteria": ["1", "2", "3"]}, label="2"), ".*a level's text; .* which is 1"),
        (record(COLOUR, label="red", targets={"red": 1}), ".*unknown key 'targets' .did you mean 'target'"),
        (record(URGENCY, label=True), ".*unknown label True"),
        (record(RAINING, target={"maybe": 1}), ".*unknown target 'maybe'"),
        (record(RAINING, target={"true": -1}), ".*negative"),
        (record(RAINING, target=[0.5, 0.5]), ".*not an object"),
        (record(RAINING, label=True, tier="tough"), ".*none of easy"),
        ({"questions": {}}, "state is required"),
        ([1], "each line must be a JSON object"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, problem):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps(record(RAINING, label=True))}\n\n{json.dumps(line)}")
    with pytest.raises(ConfigError, match=f"a.jsonl, line 3: {problem}"):
        read_labelled(path)


def test_many_bad_lines_are_counted_and_an_empty_file_is_refused(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("{oops\n" * 8)
    with pytest.raises(ConfigError, match=r"line 1: not valid JSON.*line 5: .*; and 3 more$"):
        read_labelled(path)
    path.write_text(json.dumps([record(RAINING, label=True)], indent=2))
    with pytest.raises(ConfigError, match="spread over many lines"):
        read_labelled(path)
    path.write_text("\n")
    with pytest.raises(ConfigError, match="is empty"):
        read_labelled(path)


def test_overlap_ignores_case_spacing_and_the_order_of_options():
    turned = COLOUR | {"criteria": dict(reversed(COLOUR["criteria"].items()))}
    others = [record(turned, " TEXT ", label="red"), record(COLOUR, "Other", label="red"), record(RAINING, label=True)]
    assert overlap([read_example(1, record(COLOUR, label="red"))], [read_example(1, each) for each in others]) == [1]
