"""What the user says in a terminal chat: typed with editing and history, or piped."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import platformdirs

from stoker.errors import ConfigError
from stoker.system.textfile import decode_text

CLEAR = "/clear"
_LEAVE, _BLOCK = ("/bye", "/exit"), '"""'
_OLLAMAS = ("/set", "/show", "/load", "/save", "/list")  # its commands that take arguments
_HISTORY_LINES = 1000
_HELP = """\
/clear         Start a new conversation
/bye, Ctrl-D   Leave
Ctrl-C         Stop an answer, or drop the line
\"""            Begin and end a message of several lines
Up, Ctrl-R     Go back to earlier lines, or search them"""


def one_turn(prompt: str) -> list[str]:
    """What is piped in, and then the prompt."""
    piped = "" if sys.stdin.isatty() else decode_text(sys.stdin.buffer.read(), "the piped text")
    if not (text := "\n\n".join(each for each in (piped.strip("\n"), prompt) if each.strip())):
        raise ConfigError("there is nothing to answer: give a PROMPT, or pipe one in")
    return [text]


def piped_turns() -> Iterator[str]:
    for line in map(str.strip, sys.stdin):
        if line in _LEAVE:
            return
        if line:
            yield line


def typed_turns() -> Iterator[str]:
    print("/help lists the commands, and /bye leaves.", file=sys.stderr)
    with suppress(EOFError), _history():
        while (text := _typed()) not in _LEAVE:
            if text in ("/help", "/?"):
                print(_HELP, file=sys.stderr)
            elif (word := text.partition(" ")[0]) in _OLLAMAS:
                print(f"{word} is no command here; start with a flag such as --system, or see /help", file=sys.stderr)
            elif text.startswith("/") and text[1:].isalpha() and text != CLEAR:
                print(f"{text} is no command; see /help", file=sys.stderr)
            elif text:
                yield text


def _typed() -> str:
    try:
        print()
        if not (text := input("> ").strip()).startswith(_BLOCK):
            return text
        text = text.removeprefix(_BLOCK)
        while not text.rstrip().endswith(_BLOCK):
            text += "\n" + input(". ")
        return text.rstrip().removesuffix(_BLOCK).strip("\n")
    except KeyboardInterrupt:
        return ""


@contextmanager
def _history() -> Iterator[None]:
    """Importing readline gives input() its editing. Only the user may read the history's folder."""
    import readline

    path = platformdirs.user_state_path("stoker") / "chat" / "history"
    readline.set_history_length(_HISTORY_LINES)
    with suppress(OSError):
        readline.read_history_file(path)
    try:
        yield
    finally:
        with suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            readline.write_history_file(path)
