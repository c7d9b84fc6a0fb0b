"""The header of a GGUF file: its metadata, and where its tensors are.

The `gguf` package's reader takes many seconds over a vocabulary, and believes any size that it
reads. This one checks each against the file before it acts on it.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from depthbatch.core.errors import ConfigError
from depthbatch.weights.stored import Tensor, file_version

SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)

_MAGIC = b"GGUF"
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by their type's code
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MOST_ITEMS = 1 << 22  # of an array; the largest vocabularies have under a million merges
_MOST_ENTRIES = 1 << 16  # keys, or tensors
_LONGEST_STRING = 1 << 26
_LONGEST_NAME = 1 << 10


class Entry(NamedTuple):
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # as NumPy orders it
    octets: Tensor  # with a row's bytes in place of its last axis


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Entry]


def split_names(name: str) -> list[str]:
    """The names of all the parts of a split file, given any of them."""
    if not (match := SPLIT_NAME.fullmatch(name)) or not int(match[2]):
        return [name]
    return [f"{match[1]}-{i + 1:05}-of-{match[2]}{name[-5:]}" for i in range(int(match[2]))]


def read_header(path: Path) -> Header:
    """Of a file, and of the other parts if it is split. The first holds the metadata."""
    first, *others = (_read_part(path.with_name(name)) for name in split_names(path.name))
    if (count := first.metadata.get("split.count") or 1) != 1 + len(others):
        raise ConfigError(
            f"{path} is one of {count} parts, whose names must end as in -00001-of-00002.gguf"
        )
    tensors = {name: entry for part in (first, *others) for name, entry in part.tensors.items()}
    if first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise ConfigError(f"the parts of {path} are not all of one model")
    return Header(first.path, first.metadata, tensors)


def _read_part(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != _MAGIC:
                raise ConfigError(f"{path} is no GGUF file: it does not begin with GGUF")
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(_MAGIC)
        self._subject = "its header"

    def header(self) -> Header:
        if (version := self._number("I")) not in (2, 3):
            which = (
                "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
            )
            raise ConfigError(f"{self._path} {which}. Little-endian GGUF 2 and 3 are implemented")
        tensors, keys = self._count(_MOST_ENTRIES), self._count(_MOST_ENTRIES)
        metadata = {self._name(): self._value(self._number("I")) for _ in range(keys)}
        listed = {self._name(): self._listing() for _ in range(tensors)}
        alignment = metadata.get("general.alignment", 32)
        if (
            type(alignment) is not int
            or alignment < 1
            or len(listed) + len(metadata) < tensors + keys
        ):
            self._fail("its alignment is wrong, or it has a name twice")
        start, version = self._at + -self._at % alignment, file_version(self._path)
        entries = {name: self._entry(name, *listed[name], start, version) for name in listed}
        return Header(self._path, metadata, entries)

    def _listing(self) -> tuple[tuple[int, ...], int, int]:
        if not 1 <= (axes := self._number("I")) <= 4:
            self._fail(f"{self._subject} has {axes} axes")
        shape = tuple(self._number("Q") for _ in range(axes))[::-1]
        return shape, self._number("I"), self._number("Q")

    def _entry(
        self, name: str, shape: tuple[int, ...], code: int, offset: int, start: int, version: str
    ) -> Entry:
        if code not in set(GGMLQuantizationType):
            raise ConfigError(f"{name} in {self._path} has type {code}, which is not implemented")
        kind = GGMLQuantizationType(code)
        block, size = GGML_QUANT_SIZES[kind]
        stored = (*shape[:-1], shape[-1] // block * size)
        if 0 in shape or shape[-1] % block:
            self._fail(f"{name} has the shape {list(shape)}, which {kind.name} cannot hold")
        if (end := start + offset + math.prod(stored)) > len(self._data):
            self._fail(f"{name} ends at byte {end:,}, and the file at {len(self._data):,}")
        octets = Tensor(self._path, start + offset, "uint8", stored, f"{name} in {version}")
        return Entry(kind.name, shape, octets)

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._values(self._number("I"), self._count(_MOST_ITEMS))
        [value] = self._values(kind, 1)
        # As the config that it came from wrote it: 1e-05, not 9.999999747e-06.
        return float(str(np.float32(value))) if _NUMBERS.get(kind) == "f" else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string(_LONGEST_STRING) for _ in range(count)]
        if kind not in _NUMBERS:
            self._fail(f"{self._subject} has the unknown type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack(self._take(layout.size)))

    def _name(self) -> str:
        self._subject = f"what follows {self._subject}"
        self._subject = self._string(_LONGEST_NAME)
        return self._subject

    def _string(self, longest: int) -> str:
        return self._take(self._count(longest)).decode(errors="replace")

    def _count(self, most: int) -> int:
        if (count := int(_LENGTH.unpack(self._take(8))[0])) > most:
            self._fail(f"{self._subject} has a size of {count:,}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            self._fail(f"it ends within {self._subject}")
        return self._data[start : self._at]

    def _fail(self, problem: str) -> NoReturn:
        raise ConfigError(f"{self._path} is damaged or incomplete: {problem}")
