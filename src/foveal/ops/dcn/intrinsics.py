"""The vector instructions that only DCNv3's CPU kernels need.

The short loops are written here too. An inlined Numba function with a loop would count references
to its arrays at each call, and those atomic instructions cost more than the loop.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BORDER = 2
"""The zeros on each side of a map: room for both neighbours of a point that lies outside it."""

STEP = 8
"""How many coordinates `split` takes at once, and how many vectors `sum_vectors` takes."""

_INT = ir.IntType(32)


def _pointer(context: Any, builder: Any, kind: Any, array: Any, index: Any, to: Any) -> Any:
    start = builder.gep(context.make_array(kind)(context, builder, array).data, [index])
    return builder.bitcast(start, to.as_pointer())


def _call(builder: Any, name: str, returns: Any, *arguments: Any, flags: Any = ()) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, fastmath=flags)


def _tiled(builder: Any, x: Any, y: Any) -> Any:
    """The vector x, y, x, y, ..."""
    pair = ir.VectorType(x.type, 2)(None)
    pair = builder.insert_element(builder.insert_element(pair, x, _INT(0)), y, _INT(1))
    return builder.shuffle_vector(pair, pair, ir.VectorType(_INT, STEP)([0, 1] * (STEP // 2)))


def _first(builder: Any, count: Any) -> Any:
    """A mask of the first `count` of `STEP` lanes."""
    lanes = ir.VectorType(_INT, STEP)(list(range(STEP)))
    return builder.icmp_signed("<", lanes, _tiled(builder, count, count))


@intrinsic
def split(
    _typing: Any, origin: Any, grid: Any, scale: Any, offset: Any, count: Any, size: Any,
    pixels: Any, fractions: Any,
) -> Any:  # fmt: skip
    """Split `STEP` coordinates into pixels of the bordered map and fractions towards the next.

    A coordinate is origin + grid + scale * offset, rounded after each operation. `origin` and
    `size` are (x, y), the arrays come as (array, index), and only `count` offsets are read. A
    non-finite coordinate lands on the border, and its NaN propagates through the fraction.
    """
    real = offset[0].dtype

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        floats, integers = (ir.VectorType(t, STEP) for t in (context.get_value_type(real), _INT))
        suffix = f"v{STEP}f{real.bitwidth}"

        def pointer(position: int, vector: Any) -> Any:
            array, index = cgutils.unpack_tuple(builder, values[position])
            return _pointer(context, builder, signature.args[position][0], array, index, vector)

        origins, sizes = (
            _tiled(builder, *cgutils.unpack_tuple(builder, values[i])) for i in (0, 5)
        )
        scales, is_read = _tiled(builder, values[2], values[2]), _first(builder, values[4])
        offsets = _call(
            builder, f"llvm.masked.load.{suffix}.p0", floats,
            pointer(3, floats), _INT(4), is_read, floats(None),
        )  # fmt: skip
        starts = builder.fadd(origins, builder.load(pointer(1, floats), align=4))
        coordinates = builder.fadd(starts, builder.fmul(scales, offsets))
        wholes = _call(builder, f"llvm.floor.{suffix}", floats, coordinates)
        near = builder.select(builder.fcmp_ordered("<", wholes, sizes), wholes, sizes)
        is_past_edge = builder.fcmp_ordered(">", coordinates, floats(-1.0))
        near = builder.select(is_past_edge, near, floats(-float(BORDER)))
        found = builder.add(builder.fptosi(near, integers), integers(BORDER))
        builder.store(found, pointer(6, integers), align=4)
        builder.store(builder.fsub(coordinates, wholes), pointer(7, floats), align=4)

    return types.void(origin, grid, real, offset, types.int32, size, pixels, fractions), generate


def _totals(builder: Any, vectors: Any, lanes: int, bits: int) -> Any:
    """Sum each run of `lanes` numbers, in the order that LLVM's reduction has on this CPU."""

    def pick(places: Iterable[int]) -> Any:
        chosen = list(places)
        return builder.shuffle_vector(vectors, vectors, ir.VectorType(_INT, len(chosen))(chosen))

    if lanes.bit_count() == 1 and builder.module.triple.startswith("x86"):
        # There it adds the upper half to the lower, which all runs can do in the same instructions.
        while lanes := lanes // 2:
            lower = [place for place in range(vectors.type.count) if not place & lanes]
            vectors = builder.fadd(pick(lower), pick(place + lanes for place in lower))
        return vectors
    real, name = vectors.type.element, f"llvm.vector.reduce.fadd.v{lanes}f{bits}"
    totals = ir.VectorType(real, STEP)(None)
    for index in range(STEP):
        run = pick(range(index * lanes, (index + 1) * lanes))
        total = _call(builder, name, real, real(-0.0), run, flags=("reassoc",))
        totals = builder.insert_element(totals, total, _INT(index))
    return totals


@intrinsic(prefer_literal=True)
def sum_vectors(
    _typing: Any, target: Any, start: Any, vectors: Any, count: Any, lanes: Any, scale: Any
) -> Any:
    """Store the totals of `count` vectors, times `scale`, from target[start] on.

    `vectors` needs room for `STEP` more, which are read and ignored.
    """
    real, width = target.dtype, lanes.literal_value

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        target_, start_, vectors_, count_, _, scale_ = values
        many = ir.VectorType(context.get_value_type(real), STEP * width)

        def step(at: Any) -> tuple[Any, Any]:
            first = builder.mul(at, at.type(width))
            read = builder.load(_pointer(context, builder, vectors, vectors_, first, many), align=4)
            totals = _totals(builder, read, width, real.bitwidth)
            to = _pointer(context, builder, target, target_, builder.add(start_, at), totals.type)
            return builder.fmul(totals, _tiled(builder, scale_, scale_)), to

        index = count_.type
        rest = builder.urem(count_, index(STEP))
        whole = builder.sub(count_, rest)
        with cgutils.for_range_slice(builder, index(0), whole, index(STEP)) as (at, _):
            builder.store(*step(at), align=4)
        with builder.if_then(builder.icmp_unsigned(">", rest, index(0))):
            name = f"llvm.masked.store.v{STEP}f{real.bitwidth}.p0"
            is_written = _first(builder, builder.trunc(rest, _INT))
            _call(builder, name, ir.VoidType(), *step(whole), _INT(4), is_written)

    return types.void(target, types.intp, vectors, types.intp, lanes, real), generate
