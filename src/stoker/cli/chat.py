"""`stoker run` and `stoker chat`: a conversation with a running server's model, or with one that is loaded here."""

import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any, NamedTuple

import typer

from stoker.cli.ctl import Key
from stoker.cli.options import Command, with_settings
from stoker.cli.remote import DEFAULT_URL, Remote
from stoker.cli.terminal import print_error, printable
from stoker.cli.turns import CLEAR, one_turn, piped_turns, typed_turns
from stoker.config import Config
from stoker.config.server import name_key
from stoker.errors import ConfigError, RequestError, StokerError

logger = logging.getLogger("stoker")


class _Piece(NamedTuple):
    text: str
    reasoning: str
    finish_reason: str | None


Messages = list[dict[str, str]]
Answer = Generator[_Piece, None, None]
Ask = Callable[[Messages], Answer]


def _command(summary: str, *, as_ollama: bool) -> Command:
    def command(
        config: Config,
        prompt: Annotated[
            list[str] | None,
            typer.Argument(metavar="PROMPT", help="Answer this and leave. What is piped in comes before it."),
        ] = None,
        system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
        temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")] = None,
        max_tokens: Annotated[int | None, typer.Option(metavar="N", help="The most tokens in one answer.")] = None,
        seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the answers repeatable.")] = None,
        thinking: Annotated[
            bool | None,
            typer.Option("--thinking/--no-thinking", help="Reason before answering. Default: the model's own."),
        ] = None,
        url: Annotated[
            str | None,
            typer.Option(
                "--url",
                envvar="STOKER_URL",
                metavar="URL",
                help="A server to use if it has the model, and no setting says how to load it. "
                f"Default: {DEFAULT_URL}.",
            ),
        ] = None,
        key: Key = None,
    ) -> None:
        from stoker.engine.request import SamplingParams
        from stoker.engine.validation import Limits, check_params

        if len(config.adapters) > 1:
            raise ConfigError("a chat is with one adapter, so give --lora at most once")
        options: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
        check_params(SamplingParams(**options), Limits(0, 0, 0))  # before the model loads
        turns: Iterable[str] = typed_turns() if sys.stdin.isatty() else piped_turns()
        if once := bool(prompt or (as_ollama and not sys.stdin.isatty())):
            turns = one_turn(" ".join(prompt or ()))
        with _answering(config, options | {"thinking": thinking}, url, key, pulls=as_ollama) as ask:
            _converse(ask, turns, [{"role": "system", "content": system}] if system else [], once=once)

    command.__doc__ = summary
    return with_settings(command)


run = _command("Talk to a model of the library, which is pulled if need be. Piped text is one message.", as_ollama=True)
chat = _command("Talk to a model in the terminal. With no PROMPT, each piped line is a turn.", as_ollama=False)


def _converse(ask: Ask, turns: Iterable[str], opening: Messages, *, once: bool) -> None:
    messages, typed = opening, sys.stdin.isatty() and not once
    for text in turns:
        if text == CLEAR and not once:
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": text}]
        try:
            messages = [*asked, {"role": "assistant", "content": _show(ask(asked), may_stop=typed)}]
        except RequestError as error:
            if not typed or error.code != "context_length_exceeded":
                raise
            print_error(RequestError(f"{error}; /clear starts a new conversation"))


@contextmanager
def _answering(config: Config, options: dict[str, Any], url: str | None, key: str | None, pulls: bool) -> Iterator[Ask]:
    as_served = config == Config(model=config.model, hf_token=config.hf_token, offline=config.offline)
    server = Remote(url or DEFAULT_URL, key) if as_served else None
    names = _names_at(server, named=bool(url)) if server else None
    name = _among(names, config.model)
    if pulls and not name and not config.revision:
        config = _from_library(config)
        name = _among(_names_at(server, named=False), config.model) if server and names is not None else None
    if server and name:
        logger.info("Using %s at %s", name, server.url)
        yield lambda messages: _from_server(server, {"model": name, "messages": messages, **options})
        return
    from stoker.api import LLM

    def ask(messages: Messages) -> Answer:
        with closing(llm.chat(messages, stream=True, adapter=next(iter(config.adapters), None), **options)) as stream:
            yield from (_Piece(delta.text, delta.reasoning, delta.finish_reason) for delta in stream)

    with LLM(**dataclasses.asdict(config)) as llm:
        yield ask


def _names_at(server: Remote, *, named: bool) -> list[str] | None:
    """None if no stoker server answers there, which is worth a line only if the user named it."""
    try:
        return [card["id"] for card in server.get("/v1/models")["data"] if card["owned_by"] == "stoker"]
    except (StokerError, LookupError, TypeError) as error:
        if named and isinstance(error, StokerError):
            logger.warning("%s; the model is loaded here", error)
        return None


def _among(names: list[str] | None, model: str) -> str | None:
    """Never through an alias, which may stand for any model."""
    if not names or model in names:
        return model if names else None
    if os.path.exists(os.path.expanduser(model)):
        return None
    from stoker.checkpoint.library import choose, list_library

    meant = listed.name if (listed := choose(model, list_library())) else model
    return next((name for name in names if name_key(name) == name_key(meant)), None)


def _from_library(config: Config) -> Config:
    """The hub is asked only for a model that the library lacks."""
    from stoker.checkpoint.hub_name import parse_hub_name
    from stoker.checkpoint.library import choose, list_library
    from stoker.cli.library import download

    if any(os.path.exists(os.path.expanduser(each)) for each in (config.model, config.model.rpartition(":")[0])):
        return config
    if not choose(config.model, list_library()) and parse_hub_name(config.model):
        download(config.model, config)
    if not (listed := choose(config.model, list_library())):
        return config
    alone = not (config.lora or config.draft or config.reward_model)
    return dataclasses.replace(config, model=listed.name, offline=config.offline or alone)


def _from_server(server: Remote, body: dict[str, Any]) -> Answer:
    with closing(server.events("/v1/chat/completions", body | {"stream": True})) as events:
        for choice in (choice for event in events for choice in event["choices"]):
            delta = choice["delta"]
            reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
            yield _Piece(delta.get("content") or "", reasoning, choice["finish_reason"])


def _show(pieces: Answer, *, may_stop: bool) -> str:
    """Print an answer as it comes, and return as much of it as there was. Reasoning goes to stderr, dimmed."""
    answer, cut_short, in_thought = "", False, False
    try:
        with closing(pieces):
            for piece in pieces:
                if piece.reasoning:
                    typer.secho(printable(piece.reasoning), nl=False, err=True, dim=True)
                    in_thought = True
                if in_thought and piece.text:
                    print("\n", file=sys.stderr, flush=True)
                    in_thought = False
                answer += piece.text
                cut_short = piece.finish_reason == "length"
                print(printable(piece.text), end="", flush=True)
    except KeyboardInterrupt:
        if not may_stop:
            raise
    print(flush=True)
    if cut_short:
        print("(cut short by the token limit)", file=sys.stderr)
    return answer
