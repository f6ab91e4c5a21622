"""A SIMD vector for Numba kernels.

Numba leaves vectorising to LLVM, which gives up at a call to exp, at arrays that may overlap
and at short loops. A `SimdVector` is an LLVM vector of any length, which LLVM maps onto the
registers of whatever CPU it compiles for. It supports + - * / with other vectors and with
scalars. NaN propagates as usual.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.polynomial import Chebyshev, Polynomial


class _Format(NamedTuple):
    mantissa_bits: int
    bias: int
    exp_terms: int
    log_terms: int


# The terms bring each series to the format's own precision.
_FORMATS = {32: _Format(23, 127, 7, 7), 64: _Format(52, 1023, 14, 17)}


class SimdVector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"SimdVector({dtype}, {count})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: SimdVector) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.count))


class _Emitter:
    """Writes instructions on vectors of one type. Python numbers become constants."""

    def __init__(self, context: Any, builder: Any, lanes: SimdVector) -> None:
        self.builder, self.lanes = builder, lanes
        self.type = context.get_value_type(lanes)
        self.format = _FORMATS[lanes.dtype.bitwidth]

    def vector(self, value: Any) -> Any:
        if isinstance(value, int | float):
            return ir.Constant(self.type, [float(value)] * self.lanes.count)
        if value.type == self.type:
            return value
        first = self.builder.insert_element(self.vector(0), value, ir.IntType(32)(0))
        everywhere = ir.VectorType(ir.IntType(32), self.lanes.count)(None)
        return self.builder.shuffle_vector(first, first, everywhere)

    def apply(self, instruction: str, left: Any, right: Any) -> Any:
        emit = getattr(self.builder, instruction)
        return emit(self.vector(left), self.vector(right), flags=["contract"])

    def where(self, left: Any, comparison: str, right: Any, then: Any, otherwise: Any) -> Any:
        holds = self.builder.fcmp_ordered(comparison, self.vector(left), self.vector(right))
        return self.builder.select(holds, self.vector(then), self.vector(otherwise))

    def call(self, name: str, returns: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
        kind = ir.FunctionType(returns, [argument.type for argument in arguments])
        full_name = f"llvm.{name}.v{self.lanes.count}f{self.lanes.dtype.bitwidth}"
        function = cgutils.get_or_insert_function(self.builder.module, kind, full_name)
        return self.builder.call(function, arguments, fastmath=flags)

    def polynomial(self, x: Any, coefficients: list[float]) -> Any:
        result: Any = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            result = self.apply("fadd", self.apply("fmul", result, x), coefficient)
        return result

    def exp2(self, x: Any) -> Any:
        """Compute 2**x: round(x) goes into the exponent bits, and a series covers the rest."""
        mantissa_bits, bias, terms, _ = self.format
        x = self.where(x, ">", bias + 1, bias + 1, x)
        x = self.where(x, "<", -bias, -bias, x)
        # Adding this rounds x and leaves it, with the bias, in the lowest bits.
        shifter = 1.5 * 2**mantissa_bits + bias
        shifted = self.apply("fadd", x, shifter)
        rest = self.apply("fsub", x, self.apply("fsub", shifted, shifter))
        integers = ir.VectorType(ir.IntType(self.lanes.dtype.bitwidth), self.lanes.count)
        places = integers([mantissa_bits] * self.lanes.count)
        power = self.builder.shl(self.builder.bitcast(shifted, integers), places)
        series = self.polynomial(rest, [math.log(2) ** n / math.factorial(n) for n in range(terms)])
        return self.apply("fmul", series, self.builder.bitcast(power, self.type))

    def decay2(self, x: Any) -> Any:
        """Compute 2**x for x <= 0, in three quarters of the multiplications.

        It stops at the root of the smallest number, so that products with it are seldom subnormal.
        """
        mantissa_bits, bias, terms, _ = self.format
        x = self.where(x, "<", -bias // 2, -bias // 2, x)
        shifter = 1.5 * 2**mantissa_bits
        shifted = self.apply("fadd", x, shifter)
        rest = self.apply("fsub", x, self.apply("fsub", shifted, shifter))
        # Interpolation needs a term less than Taylor's series. The first stays 1, so that
        # slow decays, which are multiplied together many times, have no bias.
        slope = Chebyshev.interpolate(_secant_of_exp2, terms - 3, (-0.5, 0.5))
        series = self.polynomial(rest, [1.0, *slope.convert(kind=Polynomial).coef])
        integers = ir.VectorType(ir.IntType(self.lanes.dtype.bitwidth), self.lanes.count)
        places = integers([mantissa_bits] * self.lanes.count)
        exponent = self.builder.shl(self.builder.bitcast(shifted, integers), places)
        scaled = self.builder.add(self.builder.bitcast(series, integers), exponent)
        return self.builder.bitcast(scaled, self.type)

    def softplus(self, x: Any) -> Any:
        """max(x, 0) + log(1 + y) with y = exp(-|x|), where log(1 + y) = 2 atanh(y / (2 + y))."""
        y = self.exp2(self.apply("fmul", self.call("fabs", self.type, x), -math.log2(math.e)))
        s = self.apply("fdiv", y, self.apply("fadd", y, 2))
        odd_terms = [2 / (2 * n + 1) for n in range(self.format.log_terms)]
        logarithm = self.apply("fmul", s, self.polynomial(self.apply("fmul", s, s), odd_terms))
        return self.apply("fadd", self.where(x, ">", 0, x, 0), logarithm)

    def sigmoid(self, x: Any) -> Any:
        y = self.exp2(self.apply("fmul", x, -math.log2(math.e)))
        return self.apply("fdiv", 1, self.apply("fadd", y, 1))

    def total(self, x: Any) -> Any:
        element = self.type.element
        return self.call("vector.reduce.fadd", element, element(-0.0), x, flags=("reassoc",))


def _secant_of_exp2(x: Any) -> Any:
    """(2**x - 1) / x, as a series, so that it holds at 0."""
    return sum(math.log(2) ** (n + 1) / math.factorial(n + 1) * x**n for n in range(20))


def _element(context: Any, builder: Any, kind: Any, values: Any) -> Any:
    array, index = values[:2]
    return builder.gep(context.make_array(kind)(context, builder, array).data, [index])


def _address(context: Any, builder: Any, kind: Any, values: Any, lanes: SimdVector) -> Any:
    start = _element(context, builder, kind, values)
    return builder.bitcast(start, context.get_value_type(lanes).as_pointer())


@intrinsic(prefer_literal=True)
def load(_typing: Any, array: Any, index: Any, count: Any) -> Any:
    """array[index : index + count], unchecked. `count` must be known at compile time."""
    lanes = SimdVector(array.dtype, count.literal_value)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, values, lanes), align=4)

    return lanes(array, types.intp, count), generate


@intrinsic
def get(_typing: Any, array: Any, index: Any) -> Any:
    """array[index], without the test for a negative index."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.load(_element(context, builder, array, values))

    return array.dtype(array, types.intp), generate


@intrinsic
def put(_typing: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        builder.store(values[2], _element(context, builder, array, values))

    return types.void(array, types.intp, array.dtype), generate


def _prefetcher(locality: int) -> Any:
    """Asks for array[index : index + count] in a cache. It may lie outside the array."""

    def resolve(_typing: Any, array: Any, index: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
            byte, word, size = ir.IntType(8).as_pointer(), ir.IntType(32), values[2].type
            kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            start, line = _element(context, builder, array, values), 64 * 8 // array.dtype.bitwidth
            with cgutils.for_range_slice(builder, size(0), values[2], size(line)) as (offset, _):
                address = builder.bitcast(builder.gep(start, [offset]), byte)
                # For reading, as data.
                builder.call(function, [address, word(0), word(locality), word(1)])

        return types.void(array, types.intp, types.intp), generate

    return intrinsic(resolve)


def _writer(adds: bool) -> Any:
    def resolve(_typing: Any, array: Any, index: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
            address, vector = _address(context, builder, array, values, lanes), values[2]
            if adds:
                vector = builder.fadd(builder.load(address, align=4), vector, flags=["contract"])
            builder.store(vector, address, align=4)

        return types.void(array, types.intp, SimdVector(array.dtype, lanes.count)), generate

    return intrinsic(resolve)


@intrinsic(prefer_literal=True)
def zeros(_typing: Any, like: Any, count: Any) -> Any:
    lanes = SimdVector(like.dtype, count.literal_value)

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        return _Emitter(context, builder, lanes).vector(0)

    return lanes(like, count), generate


@numba.njit(inline="always")
def scratch(like: Any, size: int) -> Any:
    """Zeros that start on a cache line. Numba's own may not, which splits each load."""
    array = np.zeros(size + 16, like.dtype)
    skipped = (64 - np.intp(array.ctypes.data % 64)) // array.itemsize
    return array[skipped : skipped + size]


def _unary(method: Callable[[_Emitter, Any], Any], gives_scalar: bool = False) -> Any:
    def resolve(_typing: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return method(_Emitter(context, builder, lanes), values[0])

        return (lanes.dtype if gives_scalar else lanes)(lanes), generate

    return intrinsic(resolve)


def _define_operator(instruction: str, *functions: Any) -> None:
    @intrinsic
    def emit(_typing: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, SimdVector) else right

        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            return _Emitter(context, builder, lanes).apply(instruction, *values)

        return lanes(*(kind if kind == lanes else lanes.dtype for kind in (left, right))), generate

    def resolve(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures.
        if isinstance(left, SimdVector) or isinstance(right, SimdVector):
            return lambda left, right: emit(left, right)
        return None

    for function in functions:
        overload(function)(resolve)


store, add_to = _writer(adds=False), _writer(adds=True)
# Into the second-level cache, and into the first.
prefetch, prefetch_l1 = _prefetcher(locality=2), _prefetcher(locality=3)
exp2 = _unary(_Emitter.exp2)
decay2 = _unary(_Emitter.decay2)
softplus = _unary(_Emitter.softplus)
sigmoid = _unary(_Emitter.sigmoid)
total = _unary(_Emitter.total, gives_scalar=True)
_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)
