"""Undoes a file's compression and its encoding. Both are told from its bytes, since names mislead."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import math
import re
import sys
from collections.abc import Callable
from typing import Any

_SAMPLE_BYTES = 4096
_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32's other starts as UTF-16's does
_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
CONTROL = re.compile("[\0-\x07\x0e-\x1a\x1c-\x1f]")
"""Those that text does not use: not white space, and not what a terminal's log has."""


def _zstd(stream: Any) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})  # for `zstd --long=31`


def _lz4(stream: Any) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(stream, "lz4")


_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),  # pzstd starts with a frame that is to be skipped
    "xz": (rb"\xfd7zXZ\0", lzma.open),
    "lzma": (rb"\x5d\0\0[\x80\x01-\x40\0]{2}\xff{8}", lzma.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "lz4": (rb"\x04\x22\x4d\x18", _lz4),
}


def decompressed(raw: Any) -> tuple[io.BufferedReader, str | None]:
    """Also gives the compression's name. A download is sometimes compressed a second time on its way."""
    stream = io.BufferedReader(raw)
    names: list[str] = []
    for _ in range(2):
        for name, (magic, opener) in _COMPRESSIONS.items():
            if re.match(magic, stream.peek(16)):
                stream, names = io.BufferedReader(opener(stream)), [*names, name]
                break
    return stream, " and ".join(names) or None


def encoding_of(head: bytes, named: str | None) -> str:
    """A byte-order mark wins over `named`. An 8-bit encoding is never guessed, since any bytes would pass for one."""
    if head.startswith(_MARKS):
        return json.detect_encoding(head)
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if named:
        return codecs.lookup(named).name
    head = head[:_SAMPLE_BYTES]
    text = head.decode(errors="replace")
    controls = len(CONTROL.findall(text))
    if not 0 < controls < 0.9 * len(head) or controls + text.count("\ufffd") < 0.05 * len(head):
        return "utf-8"
    import charset_normalizer

    if len(head) == _SAMPLE_BYTES and any(0xD8 <= byte <= 0xDB for byte in head[-2:]):
        head = head[:-2]  # half of a surrogate pair
    matches = charset_normalizer.from_bytes(head, cp_isolation=_WIDE, threshold=math.inf)
    # The wrong byte order scatters one alphabet over many of Unicode's blocks. Vowel signs count as chaos.
    best = min(matches, key=_blocks, default=None)
    return codecs.lookup(best.encoding).name if best and (best.chaos < 1 or _blocks(best) <= 2) else "utf-8"


def may_be_utf_16(head: bytes) -> bool:
    """In UTF-16 every other byte of Devanagari is a tab, and of kana a `0`. That is valid UTF-8 too."""
    halves = head[0:_SAMPLE_BYTES:2], head[1:_SAMPLE_BYTES:2]
    return any(
        max(map(high.count, b"\t0")) > 0.9 * len(high) and len(set(low) - set(b"0123456789\n")) > 4
        for high, low in (halves, halves[::-1])
    )


def _blocks(match: Any) -> int:
    return len({ord(letter) >> 8 for letter in str(match)})


def decoded(stream: io.BufferedReader, encoding: str) -> io.TextIOWrapper:
    """Line ends become \\n. Bytes that do not decode become surrogates, so that their line can be named."""
    errors = "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    return io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, errors=errors)
