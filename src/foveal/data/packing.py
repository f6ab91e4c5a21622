"""Stores records of arrays as JSON and raw bytes. Unpacking makes only the kinds given."""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from foveal.data.names import Names

_ALIGNMENT = 8


def pack(value: Any, kinds: Iterable[type] = ()) -> bytes:
    """`kinds` are the dataclasses and named tuples that it may hold. Others raise TypeError."""
    known, body, arrays = set(kinds), bytearray(), dict[int, Any]()

    def plain(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, float, bool):
            return value
        if kind is np.ndarray and not value.dtype.hasobject:
            if id(value) not in arrays:  # Splits share the text of their names.
                arrays[id(value)] = ["array", value.dtype.str, value.shape, len(body)]
                body.extend(value.tobytes() + bytes(-value.nbytes % _ALIGNMENT))
            return arrays[id(value)]
        if isinstance(value, Path):
            return ["path", str(value)]
        if kind is Names:
            return ["names", *map(plain, value.arrays)]
        if kind is dict:
            return ["dict", *map(plain, value.items())]
        if kind in (list, tuple):
            return [kind.__name__, *map(plain, value)]
        if kind not in known:
            raise TypeError(f"{kind.__name__} cannot be packed.")
        names = [f.name for f in fields(value) if f.compare] if is_dataclass(kind) else kind._fields
        return [kind.__name__, {name: plain(getattr(value, name)) for name in names}]

    text = json.dumps(plain(value)).encode()
    return b"".join([text, b" " * (-(len(text) + 1) % _ALIGNMENT), b"\n", body])


def unpack(content: bytes, kinds: Iterable[type] = ()) -> Any:
    known, start = {kind.__name__: kind for kind in kinds}, content.index(b"\n") + 1
    arrays: dict[str, Any] = {}

    def restored(value: Any) -> Any:
        match value:
            case ["array", dtype, shape, offset]:
                if (key := str(value)) not in arrays:
                    found = np.frombuffer(content, dtype, int(np.prod(shape)), start + offset)
                    arrays[key] = found.reshape(shape).copy()
                return arrays[key]
            case ["path", text]:
                return Path(text)
            case ["names", *parts]:
                return Names(*map(restored, parts))
            case ["dict" | "list" | "tuple" as name, *items]:
                return {"dict": dict, "list": list, "tuple": tuple}[name](map(restored, items))
            case [name, dict(values)]:
                return known[name](**{field: restored(own) for field, own in values.items()})
        return value

    return restored(json.loads(content[:start]))
