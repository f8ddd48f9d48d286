"""canitoolcall's corpus of raw outputs, judged by its own strict checks."""

import pytest

from stoker.chat.conversation import Conversation, Message
from stoker.chat.formats.pattern import ReplyFormat
from stoker.chat.formats.table import REASONING_FORMATS, TOOL_FORMATS
from stoker.chat.parsing.reply import ReplyParser
from stoker.chat.reading import read_tools
from stoker.chat.reply_plan import start_of
from tests.chat.test_parsing import cut

fixtures = pytest.importorskip("canitoolcall.fixtures")
checks = pytest.importorskip("canitoolcall.checks")
results = pytest.importorskip("canitoolcall.results")

# The start of the reference model's variant, and its formats of calls and of reasoning.
VARIANTS = {
    "deepseek-v31": ("deepseek-v3.1", "think>"),
    "deepseek-v32": ("deepseek-v3.2", "think>"),
    "deepseek-v3": ("deepseek-v3", "think>"),
    "deepseek-v41": ("deepseek-v4.1", "think>"),
    "deepseek-v4": ("deepseek-v4", "think>"),
    "gemma4": ("gemma-4", "<|channel>"),
    "glm45": ("glm-4.5", "think>"),
    "glm": ("glm-4.7", "think>"),
    "gpt-oss": ("gpt-oss", "<|channel|>"),
    "kimi-k2": ("kimi-k2", "think>"),
    "kimi-k3": ("kimi-k3", "<|open|>"),
    "llama3": ("llama-3", None),
    "llama4": ("llama-4", None),
    "qwen3-coder": ("qwen-xml", None),
    "qwen3.": ("qwen-xml", "think>"),
    "qwen3-": ("hermes", "think>"),
    "v3": ("mistral-nemo", None),
    "v11-think-text": ("mistral", "think>"),
    "": ("mistral", "[THINK]"),
}
# It wants the space before a call dropped, and two others of the same form want it kept.
MISSES = {"gemma4/vllm-text-before-call"}


def parse(layout, pieces, finish):
    parser, stream = ReplyParser(layout), results.StreamAccumulator()
    for parsed in [*map(parser.push, pieces), parser.push("", finish)]:
        stream.add_reasoning(parsed.reasoning)
        stream.add_content(parsed.text)
        for call in parsed.calls:
            stream.append_tool_call(call.name, call.arguments)
    return stream.result()


@pytest.mark.slow
def test_every_fixture_parses_exactly_under_any_chunking():
    families, corpus, failures = fixtures.load_families(), fixtures.load_fixtures(), {}
    for fixture in corpus:
        family, text = families[fixture.family], fixture.raw_output
        model = next(each for each in family.reference_models if each.repo == fixture.models[0])
        calls, thoughts = next(forms for start, forms in VARIANTS.items() if model.variant.startswith(start))
        reasoning = REASONING_FORMATS.get(thoughts)
        prompt = fixture.generation_prompt or model.default_generation_prompt
        start = start_of(reasoning, Conversation((Message("user", ""),)), prompt)
        layout = ReplyFormat(TOOL_FORMATS[calls], read_tools(list(fixture.tools)), reasoning, start)
        finish = "length" if "truncated" in fixture.tags else "stop"
        chunkings = {"one": [text], "token": list(text), **{f"rand:{seed}:8": cut(text, seed) for seed in (1, 2, 3)}}
        streams = {name: parse(layout, pieces, finish) for name, pieces in chunkings.items()}
        assert all(each == streams["one"] for each in streams.values()), fixture.id
        rows = checks.run_checks(fixture, family, results.Observation(streams["one"], streams))
        if failed := [row.detail for row in rows if row.status is not results.Status.PASS]:
            failures[fixture.id] = failed[0]
    print(*failures.items(), sep="\n")
    assert len(corpus) >= 469
    assert set(failures) == MISSES
