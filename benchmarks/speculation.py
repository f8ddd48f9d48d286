"""What speculation costs, against plain decoding by turns.

python benchmarks/speculation.py prose MODEL CLIENTS    sampled prose, with the default drafters
python benchmarks/speculation.py head MODEL FILE        makes up an MTP head from a Qwen3.5 GGUF file's last layer
python benchmarks/speculation.py mtp MODEL FILE         a step that drafts 3 tokens with that head, and checks 4
"""

import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from unittest.mock import patch

import gguf
import numpy as np

from stoker.config import Config
from stoker.engine.request import Delta, Event, Request, SamplingParams
from stoker.engine.speculation.speculator import Speculator
from stoker.engine.task import ChoiceState
from stoker.llm.loading import load_model
from stoker.llm.model import Model
from stoker.tools.bench.decoding import Run, by_turns, compare

OPENINGS = [
    "The lighthouse keeper had not seen a ship for eleven weeks when,",
    "Bread rises because",
    "Nobody in the village could remember who had built the bridge, but",
    "The history of the bicycle begins",
    "Dear Margaret, I am writing to you from",
    "To plan a small garden, first",
    "When the orchestra fell silent,",
    "Glaciers shape a valley in several ways.",
]


def decode(model: Model, clients: int, tokens: int, seed: int) -> Run:
    events: SimpleQueue[Event] = SimpleQueue()
    params = SamplingParams(max_tokens=tokens, temperature=0.8, seed=seed, ignore_eos=True)
    for client in range(clients):
        prompt = model.tokenizer.encode(OPENINGS[(seed + client) % len(OPENINGS)], add_special_tokens=True)
        model.engine.submit(Request(str(client), prompt, params), events.put)
    drawn: list[tuple[int, float]] = []
    while len(drawn) < clients * tokens:
        if isinstance(event := events.get(), Delta) and event.token_id is not None:
            drawn.append((event.token_id, time.perf_counter()))
    return Run([token for token, _ in drawn], drawn[-1][1] - drawn[0][1])


def race(plain: Model, drafting: Model, clients: int, tokens: int) -> None:
    one, other = (partial(decode, model, clients, tokens) for model in (plain, drafting))
    for model in (plain, drafting):
        decode(model, clients, 8, 0)
    before, result = drafting.engine.stats(), compare(by_turns(one, other, 3))
    after, (low, high) = drafting.engine.stats(), result.spread
    print(
        f"{clients} at once: {result.changed:.1f} tokens/s against {result.plain:.1f}, {result.ratio:.3f} times "
        f"({low:.3f} to {high:.3f}), or {1 / result.ratio:.2f} plain steps a token; "
        f"{after.accepted_tokens - before.accepted_tokens} of {after.drafted_tokens - before.drafted_tokens} right"
    )


class AlwaysThree(Speculator):
    def draft(self, choices: list[ChoiceState], room: int, timed: bool) -> dict[ChoiceState, list[int]]:
        return self._drafters[-1].draft({each: min(3, each.task.max_tokens - each.generated - 1) for each in choices})

    def record(self, choices: list[ChoiceState], guesses: int, seconds: float) -> None:
        pass


def write_head(model: str, path: Path) -> None:
    source, out = gguf.GGUFReader(model), gguf.GGUFWriter(path, "qwen35")
    keys = {name: field for name, field in source.fields.items() if name.startswith("qwen35.")}
    layers, width = (keys[f"qwen35.{name}"].contents() for name in ("block_count", "embedding_length"))
    for name, field in keys.items():
        out.add_key_value(name, layers + 1 if name.endswith("block_count") else field.contents(), *field.types)
    out.add_uint32("qwen35.nextn_predict_layers", 1)
    for tensor in source.tensors:
        if tensor.name.startswith((f"blk.{layers - 1}.", "token_embd")):
            out.add_tensor(
                tensor.name.replace(f".{layers - 1}.", f".{layers}."), tensor.data, raw_dtype=tensor.tensor_type
            )
    mixing, kind = np.random.default_rng(0).normal(0, 0.02, (width, 2 * width)), gguf.GGMLQuantizationType.Q8_0
    out.add_tensor(f"blk.{layers}.nextn.eh_proj.weight", gguf.quantize(mixing.astype(np.float32), kind), raw_dtype=kind)
    for name in ("enorm", "hnorm", "shared_head_norm"):
        out.add_tensor(f"blk.{layers}.nextn.{name}.weight", np.ones(width, np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def main(task: str, model: str, more: str) -> None:
    if task == "head":
        write_head(model, Path(more))
        return
    with patch("stoker.llm.assembly.Speculator", AlwaysThree if task == "mtp" else Speculator):
        drafting = load_model(Config(model=model, draft=more if task == "mtp" else None))
    with closing(drafting), closing(load_model(Config(model=model, draft="none"))) as plain:
        race(plain, drafting, *((1, 48) if task == "mtp" else (int(more), 64)))


if __name__ == "__main__":
    main(*sys.argv[1:])
