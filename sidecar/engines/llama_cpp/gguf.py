"""Reads a GGUF file's header: the model's keys and the size of each tensor."""

import math
import os
import stat
import struct
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from msgspec import Struct

from sidecar.core.demand import SizeUnknown
from sidecar.core.units import MIB

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT, _ARRAY = 8, 9
_CHUNK = MIB
# Each is several times what the largest known model has. They bound the time and memory that a bad file can cost.
MOST_LAYERS = 1024
_MOST_KEYS = 1024
_MOST_TENSORS = 32_768
_MOST_STRINGS = 3_000_000
_LONGEST_HEADER = 256 * MIB
_LONGEST_NAME = 256
_MOST_NUMBERS = 64 * MOST_LAYERS  # that are kept


class Header(Struct, kw_only=True):
    architecture: str = ""
    keys: dict[str, int | list[int]] = {}  # whole numbers and booleans, without the architecture in front
    vocabulary: int = 0
    blocks: dict[int, dict[str, int]] = {}  # bytes of each tensor `blk.N.NAME`
    others: dict[str, int] = {}  # bytes of the remaining tensors


class _Tensor(NamedTuple):
    offset: int
    name: str
    kind: int
    values: int


def read_header(path: str) -> Header:
    """Raises SizeUnknown, or OSError."""
    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        info = os.fstat(file.fileno())
        try:
            if not stat.S_ISREG(info.st_mode):
                raise SizeUnknown("is not a regular file")
            return _Reader(file, info.st_size).header()
        except SizeUnknown as cause:
            raise SizeUnknown(f"{path} {cause}") from None


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self._chunk, self._chunk_start = b"", 0
        self._at = 0
        self._strings = self._numbers = 0

    def header(self) -> Header:
        if self._size < 4 or self._take(4) != b"GGUF":
            raise SizeUnknown("is not a GGUF file")
        version, tensor_count, key_count = self._unpack("<IQQ")
        if version not in (2, 3):
            raise SizeUnknown(f"has GGUF version {version}, and only 2 and 3 are read")
        _check(key_count <= _MOST_KEYS and tensor_count <= _MOST_TENSORS, f"{key_count} keys, {tensor_count} tensors")
        header = Header()
        for _ in range(key_count):
            self._read_key(header)
        prefix = f"{header.architecture}."
        header.keys = {name.removeprefix(prefix): value for name, value in header.keys.items()}
        for name, size in self._tensor_sizes(tensor_count, header.keys.get("general.alignment", 32)):
            kind, _, rest = name.partition(".")
            layer, _, part = rest.partition(".")
            if kind == "blk" and layer.isdecimal() and int(layer) < MOST_LAYERS:
                header.blocks.setdefault(int(layer), {})[part] = size
            else:
                header.others[name] = size
        return header

    def _read_key(self, header: Header) -> None:
        name, (kind,) = self._name(), self._unpack("<I")
        if name == "general.architecture" and kind == _TEXT:
            header.architecture = self._name()
            return
        is_list, count = kind == _ARRAY, 1
        if is_list:
            kind, count = self._unpack("<IQ")
        if name == "tokenizer.ggml.tokens":
            header.vocabulary = count
        if kind == _TEXT:
            self._skip_strings(count)
            return
        _check(kind in _NUMBERS, f"a value of type {kind}")
        if _NUMBERS[kind] in "fd" or count > MOST_LAYERS:
            self._at += count * struct.calcsize(_NUMBERS[kind])
        else:
            self._numbers += count
            _check(self._numbers <= _MOST_NUMBERS, "too many numbers")
            values = [min(max(0, int(value)), 2**32) for value in self._unpack(f"<{count}{_NUMBERS[kind]}")]
            header.keys[name] = values if is_list else values[0]

    def _skip_strings(self, count: int) -> None:
        """Nearly all of a header is the vocabulary, so the inner loop does as little as it can."""
        self._strings += count
        _check(self._strings <= _MOST_STRINGS, f"a list of {count} strings")
        length_at = struct.Struct("<Q").unpack_from
        while count:
            self._load(8)
            chunk, at = self._chunk, self._at - self._chunk_start
            last = len(chunk) - 8
            while count and at <= last:
                at += 8 + length_at(chunk, at)[0]
                count -= 1
            self._at = self._chunk_start + at

    def _tensor_sizes(self, count: int, alignment: int | list[int]) -> list[tuple[str, int]]:
        """A tensor's size is the gap to the next one, so that new quantisations need no table."""
        if not isinstance(alignment, int) or not 0 < alignment <= MIB:
            raise SizeUnknown("is damaged: its header gives an alignment that no file has")
        tensors = []
        for _ in range(count):
            name, (rank,) = self._name(), self._unpack("<I")
            _check(rank <= 4, f"a tensor of {rank} dimensions")
            *shape, kind, offset = self._unpack(f"<{rank}QIQ")
            tensors.append(_Tensor(offset, name, kind, math.prod(shape)))
        tensors.sort()
        data = self._size - -(-self._at // alignment) * alignment
        sizes = [end - start for start, end in pairwise([*(tensor.offset for tensor in tensors), data])]
        if tensors:
            # The last one has no next. It needs a bit for each value, and as much as the others of its type take.
            last = tensors[-1]
            alike = (
                min(4 * last.values, (size - alignment) * last.values // tensor.values)
                for tensor, size in zip(tensors[:-1], sizes, strict=False)
                if tensor.kind == last.kind and tensor.values
            )
            if sizes[-1] < max(last.values // 8, min(alike, default=0)):
                raise SizeUnknown(f"is truncated: its {self._size:,} bytes do not hold all of its tensors")
        return [(tensor.name, size) for tensor, size in zip(tensors, sizes, strict=True)]

    def _name(self) -> str:
        (length,) = self._unpack("<Q")
        _check(length <= _LONGEST_NAME, f"a name of {length} bytes")
        return self._take(length).decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, length: int) -> bytes:
        self._load(length)
        start = self._at - self._chunk_start
        self._at += length
        return self._chunk[start : start + length]

    def _load(self, length: int) -> None:
        """Makes the chunk hold the next `length` bytes."""
        if self._at + length <= self._chunk_start + len(self._chunk):
            return
        _check(self._at <= _LONGEST_HEADER, f"a value that ends at byte {self._at}")
        self._chunk, self._chunk_start = os.pread(self._file.fileno(), _CHUNK, self._at), self._at
        if len(self._chunk) < length:
            raise SizeUnknown(f"is truncated: its {self._size:,} bytes end inside the header")


def _check(is_plausible: bool, what: str) -> None:
    if not is_plausible:
        raise SizeUnknown(f"is damaged: its header gives {what}")
