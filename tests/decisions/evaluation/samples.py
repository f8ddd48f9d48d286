import json

import pytest

from stoker.cli import app

QUESTIONS = {
    "colour": {"type": "choice", "instructions": "Which?", "criteria": {"red": None, "green": None, "=blue": None}},
    "odd": {"type": "noul", "instructions": "Odd?"},
    "size": {"type": "score", "criteria": ["small", "middle", "large"]},
}
TEXTS = ['Zoë said "no", twice; then\nleft', "=1+1", " \t@SUM(A1)", "-5.2", "\uff1d2"]


def records(count):
    def labelled(i):
        labels = {"colour": ["red", "green", "=blue"][i % 3], "odd": i % 2 == 1, "size": 3 * i // count}
        return {id: question | {"label": labels[id]} for id, question in QUESTIONS.items()}

    return [{"id": f"n{i}", "state": f"<b>{i * 37}</b>", "questions": labelled(i)} for i in range(count)]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(each) + "\n" for each in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run(*arguments):
    """The command in this process, so that its errors come as exceptions. Returns its exit status."""
    with pytest.raises(SystemExit) as ended:
        app([str(each) for each in arguments])
    return ended.value.code
