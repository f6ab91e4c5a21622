"""Turns bytes into text, with charset-normalizer where the encoding is not given."""

import codecs
import math
import re
from collections.abc import Mapping
from itertools import filterfalse, islice
from typing import NamedTuple

from foveal.errors import InputError

# The code pages that compete, each with a penalty. The penalties were fitted to short tables of
# class names: they keep Western text Western, and settle what a few bytes cannot.
WINDOWS_CODE_PAGES = {
    "cp1252": 0,
    "gb18030": 32,
    "cp950": 34,
    "cp932": 36,
    "cp949": 38,
    "cp1251": 44,
}
DOS_CODE_PAGES = {"cp437": 0, "gb18030": 15, "cp950": 17, "cp932": 19, "cp949": 21, "cp866": 44}
_UNICODE = ("utf_8", "utf_16")
_MOST_EVIDENCE = 12

# Neither ends inside a character: no code page here has a trailing byte below "0".
_BLOCK = re.compile(rb".{1,65536}[0-\xff]*", re.DOTALL)
_WORD = re.compile(rb"[0-9@-\xff]+")
_SAMPLED_BLOCKS = 32
_SHORTEST_SAMPLE = 400


class Decoded(NamedTuple):
    text: str
    encoding: str


def decode(
    content: bytes,
    origin: object,
    encoding: str | None = None,
    code_pages: Mapping[str, int] = WINDOWS_CODE_PAGES,
) -> Decoded:
    """Decode without the byte-order mark. Unless given, the encoding is Unicode or a code page."""
    encoding = encoding or _detect(content, code_pages)
    cure = "Save it as UTF-8, or name its encoding with --encoding."
    if encoding is None:
        raise InputError(f"{origin} is not a text file in a known encoding. {cure}")
    try:
        name = codecs.lookup(encoding).name
        # A mark that was decoded would double the memory of a text in Latin letters.
        mark = len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0
        text = str(memoryview(content)[mark:], name).removeprefix("\ufeff")
    except LookupError:
        raise InputError(
            f"{origin} cannot be read: '{encoding}' is not a text encoding. Give --encoding a name "
            "such as utf-8, cp1252, gbk or shift_jis."
        ) from None
    except UnicodeError as error:
        raise InputError(f"{origin} is not a text file in {name}. {cure}") from error
    if "\0" in text:
        raise InputError(f"{origin} is not a text file in {name}. {cure}")
    return Decoded(text, name.removesuffix("-sig"))


def _detect(content: bytes, code_pages: Mapping[str, int]) -> str | None:
    from charset_normalizer import from_bytes

    sample = _sample(content)
    # With no threshold, and without "ascii", every encoding that fits is scored and returned.
    matches = from_bytes(
        sample,
        threshold=math.inf,
        cp_isolation=[*_UNICODE, *code_pages],
        preemptive_behaviour=False,
    )
    # `chaos`, the library's score for gibberish, means little for one letter and much for a dozen.
    weight = min(sum(byte > 127 for byte in set(sample)), _MOST_EVIDENCE) ** 2
    costs = {
        name: -math.inf if name in _UNICODE else code_pages[name] + weight * match.chaos
        for match in matches
        for name in match.could_be_from_charset
    }
    return min(costs, key=costs.__getitem__, default=None)


def _sample(content: bytes) -> bytes:
    """Collect the distinct words that are not ASCII, which alone tell encodings apart.

    The library looks at five spots of a long text, and skips most checks on a very short one.
    """
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content  # It cannot be cut at single bytes.
    blocks = filterfalse(bytes.isascii, (block[0] for block in _BLOCK.finditer(content)))
    words = (word for block in islice(blocks, _SAMPLED_BLOCKS) for word in _WORD.findall(block))
    sample = b"".join(word + b" " for word in dict.fromkeys(filterfalse(bytes.isascii, words)))
    return sample * (1 + _SHORTEST_SAMPLE // (len(sample) or 1))
