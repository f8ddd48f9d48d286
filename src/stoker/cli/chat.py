import dataclasses
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stoker.cli.options import with_settings
from stoker.cli.terminal import print_error
from stoker.config import Config
from stoker.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from stoker.api import Stream

# A model's text must not be able to drive the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_settings
def chat(
    config: Config,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's own.")] = None,
    max_tokens: Annotated[int | None, typer.Option(metavar="N", help="The most tokens in one answer.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the answers repeatable.")] = None,
    thinking: Annotated[
        bool | None, typer.Option("--thinking/--no-thinking", help="Reason before answering. Default: the model's own.")
    ] = None,
) -> None:
    """Talk to a model in the terminal."""
    from stoker.api import LLM
    from stoker.engine.request import SamplingParams
    from stoker.engine.validation import Limits, check_params

    if len(config.adapters) > 1:
        raise ConfigError("a chat is with one adapter, so give --lora at most once")
    options: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    check_params(SamplingParams(**options), Limits(0, 0, 0))  # before the model loads
    options["adapter"] = next(iter(config.adapters), None)
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    with LLM(**dataclasses.asdict(config)) as llm:
        for text in _turns():
            if text == "/clear":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": text}]
            try:
                stream = llm.chat(asked, stream=True, thinking=thinking, **options)
            except RequestError as error:
                if not sys.stdin.isatty() or error.code != "context_length_exceeded":
                    raise
                print_error(RequestError(f"{error}; /clear starts a new conversation"))
            else:
                messages = [*asked, {"role": "assistant", "content": _show(stream)}]


def _turns() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print("Ctrl-C stops an answer, /clear starts over, and /exit or Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while (text := input("\n> " if interactive else "").strip()) != "/exit":
            if text:
                yield text


def _show(stream: "Stream") -> str:
    """Print an answer as it comes, and return as much of it as there was. Reasoning goes to stderr, dimmed."""
    answer, cut_short, in_thought = "", False, False
    try:
        with closing(stream):
            for delta in stream:
                if delta.reasoning:
                    typer.secho(_CONTROL_CHARACTERS.sub("", delta.reasoning), nl=False, err=True, dim=True)
                    in_thought = True
                if in_thought and delta.text:
                    print("\n", file=sys.stderr, flush=True)
                    in_thought = False
                answer += delta.text
                cut_short = delta.finish_reason == "length"
                print(_CONTROL_CHARACTERS.sub("", delta.text), end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print(flush=True)
    if cut_short:
        print("(cut short by the token limit)", file=sys.stderr)
    return answer
