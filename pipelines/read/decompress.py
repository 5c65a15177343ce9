"""Stream a compressed file in bounded memory, and never take a damaged one for a shorter one.

The libraries' file objects cannot promise that: some end quietly at a cut, others at a damaged member.
"""

import bz2
import io
import lzma
import sys
from typing import IO, Any

from formats.sniff import Content
from schemas.errors import InputError

_FEED_BYTES = 64 << 10


def _decompressor(codec: Content) -> Any:
    if codec is Content.GZIP:
        from isal import igzip_lib

        return igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    if codec is Content.ZSTD:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})
    return bz2.BZ2Decompressor() if codec is Content.BZ2 else lzma.LZMADecompressor()


class Decompressed(io.RawIOBase):
    """Reads through any number of members or frames."""

    def __init__(self, file: IO[bytes], codec: Content, url: str) -> None:
        self._file, self._codec, self._url = file, codec, url
        self._member: Any = None
        self._rest = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = 0
        while count < len(buffer) and (data := self._next(min(len(buffer) - count, 1 << 20))):
            buffer[count : count + len(data)] = data
            count += len(data)
        return count

    def _next(self, limit: int) -> bytes:
        while True:
            data = b""
            if self._member is None or self._member.needs_input:
                data, self._rest = self._rest or self._file.read(_FEED_BYTES), b""
                if not data and self._member is None:
                    return b""
                ended = not data
            else:
                ended = False
            if self._member is None:
                if not (data := data.lstrip(b"\0")):  # Zeros may pad a member.
                    continue
                self._member = _decompressor(self._codec)
            try:
                output: bytes = self._member.decompress(data, limit)
            except Exception as error:  # Each codec has its errors, with no common base.
                raise self._fault(f"is damaged ({error})") from None
            if self._member.eof:
                self._rest, self._member = self._member.unused_data, None
            elif ended and not output:
                raise self._fault("is cut short: it ends inside its compressed data")
            if output:
                return output

    def _fault(self, fault: str) -> InputError:
        return InputError(f"{self._url}, {self._codec.value}, {fault}. Download or copy it again.")
