"""A model that says what a test tells it to, behind the real engine: its scheduler, cache, stops and grammars.

with scripted(template("Qwen-Qwen3-0.6B")) as bot, bot.serving() as served:
    bot.say(bot.calls(("get_weather", {"city": "Oslo"})), "It is cold.")
    served.client.chat.completions.create(...)
"""

import re
from collections import deque
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import tokenizers
from huggingface_hub import snapshot_download

import stoker
from stoker.backends.runner import Reading
from stoker.chat.formats.table import tool_format_of
from stoker.chat.formats.writing import write_calls
from stoker.chat.template import ChatTemplate
from stoker.checkpoint.folder_tokenizer import load_folder_tokenizer
from stoker.checkpoint.tokenizer import Tokenizer
from stoker.engine.cache.blocks import Cache, CacheBudget
from stoker.engine.core import Core
from stoker.engine.engine import Engine
from stoker.engine.scheduler import Scheduler
from stoker.engine.validation import Limits
from stoker.graph.cache import CacheLayout
from stoker.graph.program import Reach
from stoker.llm.model import Model
from tests.server.harness import NAME, WatchedEngine, serving
from tests.support import SMOL, shared

PAGE = 32
CHATML_WITH_THOUGHTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
_SPECIAL = re.compile(r"<[|｜][/\w▁\"]+[|｜]?>|<\w+\|>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>")  # noqa: RUF001
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def template(name):
    return shared(f"data/templates/{name}.jinja").read_text()


@cache
def _smol():
    folder = snapshot_download(SMOL, allow_patterns=["config.json", "*token*.json", "*.jinja"])
    return load_folder_tokenizer(Path(folder))


def tokenizer_for(source, *, small=False):
    """SmolLM2's, or one of single bytes, with the template's markers added as its own model would have them."""
    source = source or _smol().chat_template
    if small:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
    else:
        own = _smol().backend
        backend = tokenizers.Tokenizer(own.model)
        backend.pre_tokenizer, backend.decoder = own.pre_tokenizer, own.decoder
    form = tool_format_of(source)
    text = source + ("".join(form.markers) if form else "")
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(text)))])
    backend.add_tokens(sorted(set(_ADDED.findall(text))))
    return Tokenizer(backend, chat_template=source, special_tokens={"bos_token": "<s>", "eos_token": "</s>"})


class _Runner:
    """Its cache holds tokens, so it knows each row's whole text however that was cached, forked or drafted."""

    layout = CacheLayout(PAGE, (Reach(),), (1,))

    def __init__(self, tokenizer):
        self.vocab_size, self.replies, self._pages = tokenizer.vocab_size, {}, {}
        self._end = tokenizer.special_ids["</s>"]
        self._exits = [self._end, *(tokenizer.encode(each, add_special_tokens=False)[0] for each in '"}]')]

    def copy_slot(self, pool, source, target):
        self._pages[target] = dict(self._pages[source])

    def discard_slot(self, pool, slot):
        self._pages.pop(slot, None)

    def step(self, batch):
        rows = []
        for chunk in batch.chunks:
            for at, token in enumerate(chunk.tokens, chunk.position):
                self._pages.setdefault(chunk.tables[0][at // PAGE], {})[at % PAGE] = token
                rows.append((chunk.tables[0], at + 1))
        return [self._read(*rows[readout.row], readout) for readout in batch.readouts]

    def _read(self, table, length, readout):
        token = readout.choice
        if not isinstance(token, int):
            token = self._next(tuple(self._pages[table[at // PAGE]][at % PAGE] for at in range(length)))
            if readout.allowed is not None:
                allowed = np.unpackbits(readout.allowed.view(np.uint8), bitorder="little")
                token = next(
                    each for each in (token, *self._exits, int(allowed.argmax())) if allowed[each] or not allowed.any()
                )
        return Reading(token, -0.5, ((token, -0.5),)[: readout.top or 0])

    def _next(self, tokens):
        """The first token of the script that it has not said. Where a grammar forbids that, it tries again later."""
        prompt = max((each for each in list(self.replies) if tokens[: len(each)] == each), key=len)
        reply, said = self.replies[prompt], 0
        for token in tokens[len(prompt) :]:
            said += reply[said : said + 1] == [token]
        return reply[said] if said < len(reply) else self._end


class _Engine(WatchedEngine):
    def __init__(self, engine, on_request):
        super().__init__(engine)
        self._on_request = on_request

    def submit(self, request, sink):
        self._on_request(request)
        super().submit(request, sink)


class Bot:
    """`llm` is its Python API, `model` its runtime, and `requests` and `prompts` what it was sent, oldest first."""

    def __init__(self, source, respond, context, small):
        self.tokenizer = tokenizer_for(source, small=small)
        self.requests, self.prompts = [], []
        self._script, self._respond, self._runner = deque(), respond, _Runner(self.tokenizer)
        cache = Cache(self._runner.layout, self._runner, CacheBudget(1 << 16, 1 << 15))
        limits = Limits(context, self.tokenizer.vocab_size, 20)
        self.engine = Engine(Core(self._runner, Scheduler(cache, 16, 4096)), self.tokenizer, {}, limits)
        self.model = Model(NAME, _Engine(self.engine, self._take), self.tokenizer, ChatTemplate.of(self.tokenizer))
        self.llm = object.__new__(stoker.LLM)
        self.llm._model, self.llm._close = self.model, lambda: None

    def say(self, *replies):
        """The raw text of the next replies, one for each request, in place of any that are left."""
        self._script = deque(replies)

    def calls(self, *calls):
        """`(name, arguments)` pairs, as a model with this template writes them."""
        return write_calls(self.model.template.tool_abilities.form, calls)

    def serving(self, **settings):
        return serving(self.llm, **settings)

    def _take(self, request):
        self.requests.append(request)
        self.prompts.append(self.tokenizer.decode(request.prompt))
        text = self._script.popleft() if self._script else self._respond(self.prompts[-1])
        self._runner.replies[tuple(request.prompt)] = self.tokenizer.encode(text, add_special_tokens=False)


@contextmanager
def scripted(source=None, *, respond=lambda prompt: "Hello.", context=131_072, small=False):
    """`source` is a template, by default SmolLM2's. `respond` answers a prompt's text once the script has run out."""
    bot = Bot(source, respond, context, small)
    try:
        yield bot
    finally:
        bot.engine.close()
