"""Reading the text files that people type and save, whichever editor wrote them."""

import json
from pathlib import Path

from stoker.errors import ConfigError


def read_text(path: Path, *, keep_bad_bytes: bool = False) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ending.

    With `keep_bad_bytes`, bytes that are not UTF-8 come back as lone surrogates, for the caller to report.
    """
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, "surrogateescape" if keep_bad_bytes else "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not valid {error.encoding.upper()}; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
