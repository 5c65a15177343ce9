"""Archives and compression: list and open the members of a zip or a tar, and decompress a stream.

Nothing is unpacked under its own name, memory is bounded, and a file that is cut short is always an error.
"""

import bz2
import contextlib
import io
import lzma
import os
import posixpath
import re
import struct
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

from formats import storage
from formats.sniff import COMPRESSED, HEAD_SIZE, Content, sniff
from formats.storage.faults import reporting
from schemas.errors import InputError
from schemas.sources import Member, Source, ZipEntry

_IN_MEMORY = 8 << 20  # Bytes of a member. What is read of a larger one goes to the temporary folder.
_STEP = 1 << 20
_ZIP_HEADER = struct.Struct("<4s22xHH")  # The magic, and the lengths of the name and the extra field.
_ZIP_MAGIC = b"PK\x03\x04"
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_OFFICE_FILES = ("[Content_Types].xml", "META-INF/manifest.xml")
_FAULTS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error)
_OTHER_FAULTS = (EOFError, OSError, ValueError, OverflowError, NotImplementedError)  # Damage raises these too.
_FEED_BYTES = 64 << 10  # Given to a decompressor at a time.


class ListedMember(NamedTuple):
    """`open` works only until the next member is listed."""

    path: str
    size: int
    member: Member
    open: Callable[[], IO[bytes]]


def list_members(archive: Source) -> Iterator[ListedMember]:
    """List an archive's files in its own order. A compressed tar has no index, so all of it is read."""
    with storage.reader(archive.address, archive.size) as file, _explaining(archive.url):
        is_zip = file.read(2) == b"PK" and file.read(2) in (b"\x03\x04", b"\x05\x06")
        file.seek(0)
        yield from _list_zip(file, archive) if is_zip else _list_tar(file, archive)


def _list_zip(file: IO[bytes], archive: Source) -> Iterator[ListedMember]:
    with zipfile.ZipFile(file) as index:
        infos = sorted(index.infolist(), key=lambda info: info.header_offset)
    if any(info.filename in _OFFICE_FILES for info in infos):
        raise InputError(f"{archive.url} is a workbook or another office file. Save a workbook as CSV.")
    for info in infos:
        is_link = info.external_attr >> 28 == 0o12
        if is_link or info.filename.endswith(("/", "\\")):
            continue
        if info.flag_bits & 1 or info.compress_type not in _ZIP_METHODS:
            cause = "needs a password" if info.flag_bits & 1 else f"has compression method {info.compress_type}"
            raise InputError(
                f"{archive.url} cannot be read, since its member {info.filename} {cause}. "
                "Unpack it with unzip or 7z, and give the folder."
            )
        entry = ZipEntry(method=info.compress_type, stored_size=info.compress_size, crc=info.CRC)
        member = Member(archive=archive.url, archive_size=archive.size, offset=info.header_offset, zip=entry)
        path = _plain_path(info.filename.replace("\\", "/"))
        yield ListedMember(path, info.file_size, member, partial(_open_member, file, member, info.file_size))


def _list_tar(file: IO[bytes], archive: Source) -> Iterator[ListedMember]:
    stream = _TarStream(file, archive.url)
    while stream.skip_padding():  # Archives may have been joined.
        with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as tar:  # type: ignore[call-overload]
            while info := tar.next():
                tar.members.clear()
                if info.issparse():
                    raise InputError(
                        f"{archive.url} holds the sparse file {info.name}. Unpack it, and give the folder."
                    )
                if info.isfile():
                    member = Member(
                        archive=archive.url,
                        archive_size=archive.size,
                        offset=info.offset_data,
                        is_sequential=stream.is_compressed,
                    )
                    opener = partial(_open_member, stream, member, info.size)
                    yield ListedMember(_plain_path(info.name), info.size, member, opener)
        if stream.last_read != bytes(tarfile.BLOCKSIZE):  # tarfile ends quietly at a cut or a damaged header.
            raise EOFError("it lacks the mark that ends a tar")


def _plain_path(path: str) -> str:
    """Make a path relative, and spell it as the locale spells a file's."""
    relative = re.sub(r"^(\.\./)+", "", posixpath.normpath(path).lstrip("/"))
    return os.fsdecode(relative.encode("utf-8", "surrogateescape"))


@contextlib.contextmanager
def _explaining(url: str) -> Iterator[None]:
    try:
        yield
    except (*_FAULTS, *_OTHER_FAULTS) as error:
        raise InputError(f"{url}, an archive, is cut short or damaged ({error}). Download or copy it again.") from None


class _TarStream:
    """A tar's content, decompressed where it needs that. It seeks forward, and back only within its last read."""

    def __init__(self, file: IO[bytes], url: str) -> None:
        codec = sniff(file.read(HEAD_SIZE))
        file.seek(0)
        self.is_compressed = codec in COMPRESSED
        self._stream = io.BufferedReader(Decompressed(file, codec, url), 64 << 10) if self.is_compressed else file
        self._position = 0
        self._unread = self.last_read = b""

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        self.last_read = data + self._stream.read(size - len(data))
        self._position += len(self.last_read)
        return self.last_read

    def seek(self, position: int) -> None:
        if not self.is_compressed:
            self._position = self._stream.seek(position)
        elif position < self._position:
            if self._position - position > len(self.last_read):
                raise ValueError("a member's header points backward")
            self._unread = self.last_read[position - self._position :] + self._unread
            self._position, self.last_read = position, b""
        while self._position < position and self.read(min(position - self._position, _STEP)):
            pass

    def skip_padding(self) -> bool:
        """Move to the next block that is not all zeros, and tell whether there is one."""
        while block := self.read(tarfile.BLOCKSIZE):
            if block.strip(b"\0"):
                self.seek(self._position - len(block))
                return True
        return False


def _open_member(archive: Any, member: Member, size: int) -> IO[bytes]:
    """Open a member of an open zip, or of a `_TarStream`."""
    with _explaining(member.archive):
        archive.seek(member.offset)
        if member.zip:
            # `ZipFile` would read the whole index again for each task.
            magic, name_length, extra_length = _ZIP_HEADER.unpack(archive.read(_ZIP_HEADER.size))
            if magic != _ZIP_MAGIC:
                raise zipfile.BadZipFile("a member has no header")
            info = zipfile.ZipInfo(archive.read(name_length).decode("utf-8", "replace"))
            archive.read(extra_length)
            info.compress_type, info.compress_size, info.CRC = member.zip.method, member.zip.stored_size, member.zip.crc
            info.file_size = size
            archive = zipfile.ZipExtFile(archive, "r", info)
    return io.BufferedReader(_MemberFile(archive, size, member.archive))


class _MemberFile(io.RawIOBase):
    """A seekable file over the next `size` bytes of a stream. It keeps what it has taken of them."""

    def __init__(self, stream: IO[bytes], size: int, url: str) -> None:
        self._stream, self._size, self._url = stream, size, url
        self._copy = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._copied = self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        self._copy.seek(self._copied)
        while self._copied < stop:
            with _explaining(self._url):
                if not (data := self._stream.read(min(stop - self._copied, _STEP))):
                    raise EOFError("it ends inside a member")
            with reporting("write", tempfile.gettempdir()):
                self._copied += self._copy.write(data)
        self._copy.seek(self._position)
        count = self._copy.readinto(buffer)
        self._position += count
        return count

    def close(self) -> None:
        self._copy.close()
        super().close()


class SourceOpener(contextlib.ExitStack):
    """Opens sources one after the other. An archive stays open, so members in its order cost one pass over it."""

    def __init__(self) -> None:
        super().__init__()
        self._address = ""
        self._archive: Any = None

    def open(self, source: Source) -> IO[bytes]:
        member = source.member
        if member is None:
            return storage.reader(source.address, source.size)
        if source.address != self._address or (member.is_sequential and self._archive.tell() > member.offset):
            self.close()
            file = self.enter_context(storage.reader(source.address, member.archive_size))
            self._address, self._archive = source.address, file if member.zip else _TarStream(file, member.archive)
        return _open_member(self._archive, member, source.size)


@contextlib.contextmanager
def open_source(source: Source, buffered: bool = True) -> Iterator[IO[bytes]]:
    """Open a file, or a member of an archive, as a seekable stream."""
    if source.member is None:
        with storage.reader(source.address, source.size, buffered) as file:
            yield file
    else:
        with SourceOpener() as opener, opener.open(source) as file:
            yield file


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
    """A compressed file's content, through any number of members or frames.

    The libraries' own file objects end quietly at a cut or at a damaged member, as if the file were shorter.
    """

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
