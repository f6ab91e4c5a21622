"""Images inside zip and tar files. Nothing is extracted, so path traversal is impossible."""

import os
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from foveal.data.images.decode import UnreadableImage
from foveal.data.limits import IMAGE_BYTES, too_large
from foveal.data.names import Names, is_hidden, normal_name
from foveal.data.problems import Problems
from foveal.data.stamps import stamps_of
from foveal.data.stores.base import EncodedImages, Indices, Origin
from foveal.data.stores.tar_index import TarIndex, tar_index
from foveal.data.threads import in_threads
from foveal.decoding import DOS_CODE_PAGES, decode
from foveal.errors import InputError, first_line

_IN_TAR = -1
_LOCAL_HEADER = struct.Struct("<26xHH")
_IS_ENCRYPTED, _IS_UTF8 = 0x1, 0x800
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, OSError, EOFError, UnicodeError, RecursionError)


class Place(NamedTuple):
    offset: int
    stored_size: int
    size: int
    method: int = _IN_TAR
    checksum: int = 0


class Member(NamedTuple):
    archive: int
    name: str
    place: Place


@dataclass(frozen=True)
class ArchivedImages(EncodedImages):
    archives: tuple[Path, ...]
    names: Names
    places: Indices
    """For each image, its archive's number and its Place."""

    @classmethod
    def of(cls, archives: Sequence[Path], members: Sequence[Member]) -> Self:
        places = np.array([(m.archive, *m.place) for m in members], np.int64).reshape(-1, 6)
        return cls(tuple(archives), Names.of(member.name for member in members), places)

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return f"{self.file(index)}/{self.names[index]}"

    def relative_name(self, index: int) -> str:
        return normal_name(self.names[index])

    def file(self, index: int) -> str:
        return str(self.archives[self.places[index, 0]])

    def take(self, indices: Indices) -> Self:
        return type(self)(self.archives, self.names.take(indices), self.places[indices])

    @property
    def sizes(self) -> Indices:
        return self.places[:, 3]

    def origin(self) -> Origin:
        stamps = stamps_of(Names.of(map(str, self.archives)))
        return Origin(str(self.archives[0].absolute()), stamps, [self.places, *self.names.arrays])

    def content(self, index: int) -> bytes:
        number, *place = self.places[index].tolist()
        try:
            return read_member(self.archives[number], Place(*place))
        except (OSError, zlib.error, struct.error, ValueError) as error:
            raise UnreadableImage(self.name(index), first_line(error)) from error


def read_member(archive: Path, place: Place) -> bytes:
    if max(place.size, place.stored_size) > IMAGE_BYTES:
        raise ValueError(too_large(max(place.size, place.stored_size), IMAGE_BYTES))
    with archive.open("rb") as file:
        file.seek(place.offset)
        if place.method != _IN_TAR:
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
        content = file.read(place.stored_size)
    if place.method == zipfile.ZIP_DEFLATED:
        # No further than the size that it announces, whatever it really holds.
        content = zlib.decompressobj(-15).decompress(content, place.size + 1)
    is_whole = place.method == _IN_TAR or zlib.crc32(content) == place.checksum
    if len(content) != place.size or not is_whole:
        raise ValueError("it is damaged in its archive")
    return content


def list_members(
    archives: Sequence[Path], problems: Problems, encoding: str | None = None
) -> Iterator[Member]:
    """`encoding` is that of a zip's names, where the zip does not say that they are Unicode."""
    indexes = in_threads(tar_index, (path for path in archives if not _is_zip(path)))
    for number, archive in enumerate(archives):
        try:
            if _is_zip(archive):
                members = _zip_members(archive, problems, encoding)
            else:
                members = _tar_members(archive, next(indexes), problems)
            for name, place in members:
                parts = [part for part in name.replace("\\", "/").split("/") if part != "."]
                if (
                    place is None
                    or not parts
                    or ".." in parts
                    or not parts[0]
                    or ":" in parts[0][1:2]
                ):
                    problems.note(
                        f"{archive}/{name}", "it is a link or leads outside, so is left out"
                    )
                elif not any(map(is_hidden, parts)):
                    yield Member(number, "/".join(parts), place)
        except _DAMAGE as error:
            raise InputError(f"{archive} is damaged: {first_line(error)}.") from error


def _is_zip(archive: Path) -> bool:
    return archive.suffix.lower() == ".zip"


def _zip_members(
    archive: Path, problems: Problems, encoding: str | None
) -> Iterable[tuple[str, Place | None]]:
    with zipfile.ZipFile(archive) as opened:
        entries = opened.infolist()
    for entry, name in zip(entries, _zip_names(archive, entries, problems, encoding), strict=True):
        if name.endswith(("/", "\\")):
            continue
        is_plain = entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if entry.flag_bits & _IS_ENCRYPTED or not is_plain:
            raise InputError(f"{archive} is encrypted, or not in the usual compression. Unpack it.")
        sizes = entry.compress_size, entry.file_size
        place = Place(entry.header_offset, *sizes, entry.compress_type, entry.CRC)
        yield name, None if stat.S_ISLNK(entry.external_attr >> 16) else place


def _zip_names(
    archive: Path, entries: Sequence[zipfile.ZipInfo], problems: Problems, encoding: str | None
) -> list[str]:
    """Decodes the names together, since one name is too short to tell its encoding."""
    names = [entry.filename for entry in entries]
    encoded = {index: name for index, entry in enumerate(entries) if (name := _undecoded(entry))}
    if not encoded:
        return names
    origin = f"The list of names in {archive}"
    taken = decode(b"\n".join(encoded.values()), origin, encoding, DOS_CODE_PAGES).encoding
    if taken != "utf-8" and encoding is None:
        example = next(iter(encoded.values())).decode(taken)
        problems.note(
            archive,
            f"its names are not in UTF-8, and are read as {taken}, as in '{example}'. "
            "If that is wrong, name their encoding with --encoding",
        )
    for index, name in encoded.items():
        names[index] = name.decode(taken)
    return names


def _undecoded(entry: zipfile.ZipInfo) -> bytes | None:
    """Returns the bytes of a name that zipfile took for cp437 for want of an encoding."""
    # On Windows `filename` has lost its backslashes, which may be halves of Shift-JIS characters.
    name = entry.orig_filename
    if entry.flag_bits & _IS_UTF8 or name.isascii():
        return None
    # From Python 3.12, zipfile prefers the Unicode name that some tools put in an extra field.
    return name.encode("cp437") if entry.filename == name.replace(os.sep, "/") else None


def _tar_members(
    archive: Path, index: TarIndex, problems: Problems
) -> Iterable[tuple[str, Place | None]]:
    for name, (offset, size) in zip(index.names, index.places.tolist(), strict=True):
        yield name, Place(offset, size, size) if size >= 0 else None
    if index.unread:
        problems.note(
            archive,
            f"its list of files ends at a block of zeros, {index.unread:,} bytes before its end, "
            "and any images there are left out. If it is damaged, copy or download it again",
        )
