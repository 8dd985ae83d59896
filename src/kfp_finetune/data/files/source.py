"""Opening a data file as bytes or as text: decompression, decoding and size limits."""

import bz2
import gzip
import io
import itertools
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import chardet
import pyarrow as pa

from kfp_finetune.core.logs import log
from kfp_finetune.errors import DataError
from kfp_finetune.settings import DataSettings

FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet, Arrow, xlsx or plain text"
MAX_ROW_CHARACTERS = 64 << 20
MAX_NESTING = 100
MAX_EXPANSION = 1000
"""A compressed file may unpack to this many times its size, or to ``ALWAYS_UNPACKED_BYTES``."""
ALWAYS_UNPACKED_BYTES = 128 << 20

Columns = tuple[str, ...]

_BLOCK = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.CompressedInputStream(str(path), "zstd"),
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
# The encodings that chardet may choose from. Those that reinterpret ASCII bytes (UTF-7, HZ,
# ISO-2022, plain Shift_JIS) are left out, because they would misread some valid UTF-8.
_UTF8 = ("utf-8", "utf-8-sig", "ascii")
_ENCODINGS = (
    *_UTF8,
    *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("big5hkscs", "euc_jis_2004", "gb18030", "koi8-r", "mac-roman"),
)
_SAMPLE_BLOCK_BYTES = 256
_SAMPLE_BLOCKS = 16


class BadRow(Exception):
    """One row cannot be used, and the message says why.

    The message is stored in the prepared data's report, which is part of a training's key. So
    rewording one retrains the models of users who skip such rows.
    """


class ErrorCell(str):
    """A spreadsheet's cell that shows an error, such as ``#REF!``."""

    __slots__ = ()


class Struct(dict[str, Any]):
    """The fields of an Arrow struct that are not null.

    A struct has every field that any row has, so a call of one tool would otherwise get the
    arguments of all other tools. In an answer that is learned as JSON, the nulls are meant.
    """

    __slots__ = ("all_keys",)
    all_keys: tuple[str, ...]


class WrongColumns(BadRow):
    """A row's columns match no known layout. The message already says what to do."""


class TemplateDrops(BadRow):
    """A sound row that the chat template cannot write. The message already says what to do."""


class LeftOut(BadRow):
    """A sound row that must not be learned. It is dropped and counted whatever ``on_bad_row`` says.

    It is no bad row, so it does not count in ``bad_rows``.
    """


@dataclass(frozen=True)
class RawRecord:
    """One row of a file: its cells by column name, or the reason why it cannot be read."""

    where: str
    """The file and the line or row, for messages."""
    cells: dict[str, Any] | BadRow
    partition: dict[str, str] = field(default_factory=dict)
    """Cells that come from partition folders, such as ``topic=garden``."""


@dataclass
class DataFile:
    """One file of a dataset. It can be read from its start any number of times."""

    path: Path
    name: str
    settings: DataSettings
    recognises: Callable[[Columns], bool]
    """Says whether columns of these names form a known layout."""

    @property
    def suffix(self) -> str:
        """The extension under any compression. It counts only where the content is ambiguous."""
        return Path(re.sub(r"\.(gz|zstd?|xz|bz2)$", "", self.name.lower())).suffix

    @property
    def max_unpacked_bytes(self) -> int:
        """The largest size that this file may unpack to."""
        return max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * self.path.stat().st_size)

    @cached_property
    def decompressor(self) -> Callable[[Path], Any] | None:
        """The function that opens the file if its first bytes show it is compressed, else None."""
        with self.path.open("rb") as file:
            magic = file.read(8)
        return next(
            (opener for start, opener in _DECOMPRESSORS.items() if magic.startswith(start)), None
        )

    def open(self) -> IO[bytes]:
        """Open the decompressed bytes. The stream can seek only if the file is not compressed."""
        if self.decompressor is None:
            return self.path.open("rb")
        return io.BufferedReader(_SizeLimitedStream(self.decompressor(self.path), self), _BLOCK)

    @cached_property
    def start(self) -> bytes:
        """The first decompressed bytes."""
        with self.open() as stream:
            return stream.read(4096)

    @cached_property
    def head(self) -> str:
        """The first characters, enough to detect the format and to hold a very wide header."""
        with self.text() as text:
            return (text.read(1 << 16) + text.readline(1 << 20)).lstrip("\ufeff")

    def text(self) -> IO[str]:
        """Open the file as text, with universal newlines.

        An invalid byte becomes a lone surrogate, so that only its own row is refused later.
        """
        errors = "strict" if self.encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
        return io.TextIOWrapper(self.open(), self.encoding, errors)

    def lines(self) -> Iterator[str]:
        """Yield the lines with their newlines, less the byte order marks of concatenated files."""
        with self.text() as text:
            for number, line in enumerate(
                iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1
            ):
                if len(line) > MAX_ROW_CHARACTERS:
                    raise self.too_large(number)
                if line != "\x1a":  # The DOS end-of-file mark.
                    yield line.lstrip("\ufeff")

    def too_large(self, line: int) -> DataError:
        """Return the error for a row that is over the size limit."""
        return DataError(
            f"{self.name}, line {line}: the row is longer than {MAX_ROW_CHARACTERS >> 20} MB. "
            "Check for a missing line break or closing quote, or split it."
        )

    def too_compressed(self) -> DataError:
        """Return the error for a file that unpacks to more than the limit."""
        return DataError(
            f"{self.name} unpacks to over {MAX_EXPANSION} times its size. If it really is data, "
            "unpack it yourself."
        )

    @cached_property
    def encoding(self) -> str:
        """The ``encoding`` setting, or else the encoding that chardet detects."""
        encoding = self.settings.encoding or self.detect_encoding()
        if encoding in _UTF8:
            return "utf-8"
        if self.settings.encoding:
            log.info("%s is read as %s.", self.name, encoding)
        else:
            log.warning(
                "%s is not UTF-8, and is read as %s. If that gives wrong characters, set encoding.",
                self.name,
                encoding,
            )
        return encoding

    def detect_encoding(self) -> str:
        """Return the encoding that chardet takes the file to have."""
        guess = chardet.detect(self.sample, include_encodings=_ENCODINGS, compat_names=False)
        return guess["encoding"] or "utf-8"

    @cached_property
    def sample(self) -> bytes:
        """The first block of the file, and the first blocks after it that are not ASCII.

        Only those bytes tell encodings apart, and they may come very late in a large file. Both
        halves of a UTF-8 character that straddles two blocks are non-ASCII, so none is torn.

        Stray bytes among UTF-8 are left out. For one of them, chardet would choose a legacy
        encoding, and every other row would be trained on with wrong characters.
        """
        with self.open() as stream:
            blocks = iter(lambda: stream.read(_SAMPLE_BLOCK_BYTES), b"")
            first = next(blocks, b"")
            non_ascii = itertools.filterfalse(bytes.isascii, blocks)
            sample = first + b"".join(itertools.islice(non_ascii, _SAMPLE_BLOCKS))
        text = sample.decode("utf-8", "ignore")
        stray_bytes = len(sample) - len(text.encode())
        is_utf8 = stray_bytes <= sum(not character.isascii() for character in text)
        return text.encode() if is_utf8 else sample


class _SizeLimitedStream(io.RawIOBase):
    """Stops a decompression bomb by failing once too many bytes have been read."""

    def __init__(self, stream: Any, file: DataFile) -> None:
        self._stream = stream
        self._file = file
        self._bytes_left = file.max_unpacked_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise self._file.too_compressed()
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()
