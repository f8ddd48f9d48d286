"""Delta tasks that a tiny random model can learn, and a short way to tune on them."""

import json

import safetensors.torch

from stoker.config import Config
from stoker.tune.run import tune
from stoker.tune.settings import TuneSettings

COLOURS = {"red": "rrrrrr", "green": "gggggg", "blue": "bbbbbb"}


def colour_line(index, **fields):
    label = list(COLOURS)[index % 3]
    question = {"type": "choice", "instructions": "Hue?", "criteria": dict.fromkeys(COLOURS), "label": label}
    return {"state": f"{index} {COLOURS[label]}", "questions": {"hue": question | fields}}


def colours(count, start=0):
    return [colour_line(index) for index in range(start, start + count)]


def chat_line(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(each) + "\n" for each in lines))
    return path


def read_lines(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def run(base, train, output, dev=None, overwrite=False, **settings):
    whole = {} if dev else {"dev_share": 0}
    settings = TuneSettings(**{"steps": 4, "learning_rate": 5e-3, "batch_size": 6, "dev_passes": 1} | whole | settings)
    return tune(Config(model=str(base), device="cpu"), train, output, settings, dev=dev, overwrite=overwrite)


def events(output, kind="step"):
    return [each for each in read_lines(output / "metrics.jsonl") if each["event"] == kind]


def adapter_weights(output):
    return safetensors.torch.load_file(output / "adapter_model.safetensors")
