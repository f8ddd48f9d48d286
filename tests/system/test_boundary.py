"""All that differs by operating system is in `system`, which stands on nothing else of stoker's."""

import re
from pathlib import Path

import pytest

import stoker

SOURCE = Path(stoker.__file__).parent
# What only `system` may name, and the files that are let off.
RULES = {
    r"^\s*(import|from) (fcntl|resource|multiprocessing|pwd|termios|msvcrt|winreg)\b": (),
    r"^\s*(import|from) subprocess\b": ("planning/hardware.py",),  # runs one script to its end, in an isolated Python
    r"\bsys\.platform\b|\bos\.name\b": (),
    r"\bos\.(fork|kill|exec|setsid|sched_|sysconf|posix_|pread|pwrite|register_at_fork|O_[A-Z])": (),
    r"\bsignal\.(setitimer|SIG(?!TERM|INT|_))|\bprctl\b|\.madvise\(|\bmmap\.MA[PD]|\bTCP_KEEP": (),
    r"[\"']/?proc/": (),
    r"httpx2\.(Async)?Client\(|\bhttp\.client\b|\burllib\.request\b": (),
}


def sources(*, of_system):
    texts = {path.relative_to(SOURCE).as_posix(): path.read_text("utf-8") for path in SOURCE.rglob("*.py")}
    return {name: text for name, text in texts.items() if name.startswith("system/") == of_system}


@pytest.mark.parametrize("pattern", RULES)
def test_only_system_knows_the_operating_system(pattern):
    found = [name for name, text in sources(of_system=False).items() if re.search(pattern, text, re.MULTILINE)]
    assert sorted(found) == sorted(RULES[pattern])


def test_system_imports_only_the_errors():
    text = "\n".join(sources(of_system=True).values())
    assert set(re.findall(r"(?:from|import) stoker\b\.?(\w*)", text)) == {"errors", "system"}
