"""A file's bytes and lines, whatever its compression and encoding, within stated limits."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from kfp_finetune.core.logs import log
from kfp_finetune.errors import DataError
from kfp_finetune.settings import DataSettings

FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet, Arrow, xlsx or plain text"
MAX_ROW_CHARACTERS = 64 << 20
MAX_NESTING = 100
MAX_EXPANSION = 1000
"""A compressed file may unpack to so many times its size, or to ``ALWAYS_UNPACKED_BYTES``."""
ALWAYS_UNPACKED_BYTES = 128 << 20

Columns = tuple[str, ...]

_BLOCK = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.CompressedInputStream(str(path), "zstd"),
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# What other legacy encodings look like when read as Windows-1252: runs of accents, bytes that it
# leaves undefined, and symbols, accented capitals or Icelandic letters inside words.
_NOT_WESTERN = re.compile(
    r"[^\x00-\x7f\u2013-\u2026\xa0]{4}|\ufffd|[a-z][\u0192\u02c6\u02dc\u2020\u2021\u2030\u017d\xc0-\xd6\xd8-\xde]"
    r"|[a-z][\xf0\xfd\xfe]|[a-zA-Z][\xa1-\xac\xaf\xb1-\xb3\xb5\xb6\xb8\xb9\xbc-\xbf\u201a\u201e][a-z]"
)


class BadRow(Exception):
    """Why one row cannot be used."""


class ErrorCell(str):
    """A spreadsheet's cell that shows an error, such as ``#REF!``."""

    __slots__ = ()


class WrongColumns(BadRow):
    """A row whose columns are not understood. Its message ends with its own advice."""


@dataclass(frozen=True)
class RawRecord:
    """One row of a file: its cells by column name, or why it has none."""

    where: str
    cells: dict[str, Any] | BadRow
    partition: dict[str, str] = field(default_factory=dict)
    """Further cells, from the names of the file's folders."""


@dataclass
class DataFile:
    """One file of a dataset. It can be read from its start any number of times."""

    path: Path
    name: str
    settings: DataSettings
    recognises: Callable[[Columns], bool]
    """Whether columns of these names make up a row."""

    @property
    def suffix(self) -> str:
        """The name's ending, without that of its compression. It only settles doubts."""
        return Path(re.sub(r"\.(gz|zstd?|xz|bz2)$", "", self.name.lower())).suffix

    @property
    def most_bytes(self) -> int:
        """What this file may unpack to."""
        return max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * self.path.stat().st_size)

    @cached_property
    def decompressor(self) -> Callable[[Path], Any] | None:
        """What opens the file, if it is compressed."""
        with self.path.open("rb") as file:
            magic = file.read(8)
        return next((way for start, way in _DECOMPRESSORS.items() if magic.startswith(start)), None)

    def open(self) -> IO[bytes]:
        """The unpacked bytes. Only an uncompressed file can seek."""
        if self.decompressor is None:
            return self.path.open("rb")
        return io.BufferedReader(_Limited(self.decompressor(self.path), self), _BLOCK)

    @cached_property
    def start(self) -> bytes:
        """The first bytes."""
        with self.open() as stream:
            return stream.read(4096)

    @cached_property
    def head(self) -> str:
        """The first characters: enough to tell the format by."""
        with self.text() as text:
            return text.read(1 << 16).lstrip("\ufeff")

    def text(self) -> IO[str]:
        """The characters, with every kind of line end as ``\\n``. A damaged byte spoils one row."""
        errors = "strict" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        return io.TextIOWrapper(self.open(), self.encoding, errors)

    def lines(self) -> Iterator[str]:
        """The lines, with their ends, and without the marks that joined-up files leave."""
        with self.text() as text:
            for number, line in enumerate(
                iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1
            ):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise self.too_large(number)
                if line != "\x1a":  # The end of a DOS file.
                    yield line.lstrip("\ufeff")

    def too_large(self, line: int) -> DataError:
        """The refusal of a row past the limit."""
        return DataError(
            f"{self.name}, line {line}: the row is longer than {MAX_ROW_CHARACTERS >> 20} MB. "
            "Check for a missing line break or closing quote, or split it."
        )

    def too_compressed(self) -> DataError:
        """The refusal of a file that unpacks past the limit."""
        return DataError(
            f"{self.name} unpacks to over {MAX_EXPANSION} times its size. If it really is data, "
            "unpack it yourself."
        )

    @cached_property
    def encoding(self) -> str:
        """The setting, else what the bytes show. A guess that could be wrong is refused."""
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if self.start.startswith(mark):
                return encoding
        if self.settings.encoding:
            return self.settings.encoding
        even, odd = (self.start[side::2].count(0) for side in (0, 1))
        if max(even, odd) > len(self.start) / 10 and min(even, odd) < max(even, odd) / 4:
            return "utf-16-be" if even > odd else "utf-16-le"
        with self.open() as stream:
            blocks = iter(lambda: stream.read(_BLOCK), b"")
            sample = next(
                (block + stream.read(_BLOCK) for block in blocks if not block.isascii()), b""
            )
        as_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample)
        damaged = len(re.findall("[\udc80-\udcff]", as_utf8))
        if damaged <= len(re.findall("[^\x00-\x7f]", as_utf8)) / 2 or b"\0" in self.start:
            return "utf-8"
        if _NOT_WESTERN.search(sample.decode("cp1252", "replace")):
            raise DataError(
                f"{self.name} is neither UTF-8 nor, it seems, Windows-1252. Save it as UTF-8, or "
                "set encoding, such as cp1250, cp1251, shift_jis, gbk, mac_roman or cp1252."
            )
        log.warning("%s is not UTF-8, and is read as Windows-1252. See encoding.", self.name)
        return "cp1252"


class _Limited(io.RawIOBase):
    def __init__(self, stream: Any, file: DataFile) -> None:
        self._stream, self._file, self._left = stream, file, file.most_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._left -= len(data)
        if self._left < 0:
            raise self._file.too_compressed()
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()
