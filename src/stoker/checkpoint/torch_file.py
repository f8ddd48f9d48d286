"""Plain data and tensors from a `torch.save` file, without PyTorch.

The pickle is interpreted here, and nothing that it names is imported or called. Even a restricted `pickle.Unpickler`
lets a few bytes allocate gigabytes for its memo, or overflow the C stack by hashing nested tuples.
"""

import math
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.checkpoint.files import File, model_error
from stoker.checkpoint.weight import Floats

_LARGEST_PICKLE, _LARGEST_STORAGE = 1 << 21, 1 << 28
_TYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "BFloat16Storage": "<u2"}
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_DICT, _TENSOR, _PARAMETER = (
    "collections OrderedDict",
    "torch._utils _rebuild_tensor_v2",
    "torch._utils _rebuild_parameter",
)


@dataclass(frozen=True)
class _Name:
    text: str


@dataclass(frozen=True)
class Tensor:
    """As the pickle describes it. Nothing is checked or read before `floats`."""

    path: Path
    folder: str
    arguments: tuple[Any, ...]

    def floats(self) -> Floats:
        with _archive(self.path) as archive:
            (_, kind, key, _, _), offset, shape, strides = self.arguments[:4]
            stored = kind.text.removeprefix("torch ")
            if stored not in _TYPES or type(key) is not str:
                raise ValueError("a tensor does not hold floats")
            numbers = offset, *shape, *strides
            if len(shape) != len(strides) or len(shape) > 8 or not all(type(n) is int and n >= 0 for n in numbers):
                raise ValueError("a tensor's shape is not valid")
            data = np.frombuffer(_read(archive, f"{self.folder}data/{key}", _LARGEST_STORAGE), _TYPES[stored])
            last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if last >= len(data) or not 0 < math.prod(shape) <= len(data):
                raise ValueError("a tensor does not fit its storage")
            view = np.lib.stride_tricks.as_strided(data[offset:], shape, [each * data.itemsize for each in strides])
            floats = (view.astype(np.uint32) << 16).view(np.float32) if stored == "BFloat16Storage" else view
            return np.array(floats, np.float32, order="C")


def read_torch_file(path: Path) -> object:
    """The result may nest deeply or hold itself, so it must not be printed or walked."""
    File(path)  # names a pipe, an empty file or a git-lfs pointer for what it is
    with _archive(path) as archive:
        name = next((each for each in archive.namelist() if each.endswith("/data.pkl")), "data.pkl")
        folder = name.removesuffix("data.pkl")
        if f"{folder}byteorder" in archive.namelist() and _read(archive, f"{folder}byteorder", 16) != b"little":
            raise ValueError("it is not little-endian")
        return _interpret(_read(archive, name, _LARGEST_PICKLE), path, folder)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, ValueError, OSError) as error:
        raise model_error(path, f"is not plain data and tensors from torch.save: {error}") from None
    except (LookupError, TypeError, AttributeError, OverflowError, RuntimeError, EOFError):
        raise model_error(path, "is corrupt, or was not written by torch.save") from None


def _read(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED or max(entry.file_size, entry.compress_size) > limit:
        raise ValueError(f"{name} is compressed, or over {limit} bytes")
    return archive.read(entry)


def _interpret(pickled: bytes, path: Path, folder: str) -> object:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, Any] = {}

    def take(start: int) -> list[Any]:
        taken, stack[start:] = stack[start:], []
        return taken

    for opcode, argument, _ in pickletools.genops(pickled):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode.name == "EMPTY_DICT" else [])
            case "MARK":
                marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" as name:
                stack.append(tuple(take(marks.pop() if name == "TUPLE" else -int(name[-1]))))
            case "APPEND" | "APPENDS" as name:
                items = take(-1 if name == "APPEND" else marks.pop())
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS" as name:
                items = take(-2 if name == "SETITEM" else marks.pop())
                # Only these are of any use, and others can be made slow to hash.
                stack[-1].update(pair for pair in zip(items[::2], items[1::2], strict=True) if type(pair[0]) is str)
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE" as name:
                memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL" | "STACK_GLOBAL" as name:
                stack.append(_known(str(argument) if name == "GLOBAL" else " ".join(take(-2))))
            case "REDUCE":
                maker, arguments = take(-2)
                if maker.text == _TENSOR:
                    stack.append(Tensor(path, folder, arguments))
                else:
                    stack.append(arguments[0] if maker.text == _PARAMETER else {})
            case "BUILD":  # a state dict's `_metadata`
                stack.pop()
            case "PROTO" | "FRAME" | "BINPERSID" | "STOP":  # a storage stays the tuple that names it
                pass
            case name:
                raise ValueError(f"its pickle uses {name}")
    return stack.pop()


def _known(name: str) -> _Name:
    if name not in (_DICT, _TENSOR, _PARAMETER) and not (name.startswith("torch ") and name.endswith("Storage")):
        raise ValueError(f"it would run {name.replace(' ', '.'):.80}")
    return _Name(name)
