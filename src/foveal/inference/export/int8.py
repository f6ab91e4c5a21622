"""Rewrites an ONNX graph in int8, with standard operators only."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from onnxruntime import quantization

from foveal.inference.export.deployed import Feed, quietly
from foveal.inference.export.onnx_file import blaming_onnxruntime, require_standard
from foveal.inference.export.rounding import round_weights

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_FEWEST_WEIGHTS = 2**14
# Without VNNI, x86 adds two products in 16 bits, which weights beyond ±64 can overflow. Unsigned
# weights cannot, but are hardly faster there than floats.
_WEIGHTS = {"weight_type": quantization.QuantType.QInt8, "per_channel": True, "reduce_range": True}
_REDUCED_LIMIT, _LIMIT = 64, 127


class _Reader(NamedTuple):
    feeds: Iterator[Feed]

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


def write(
    source: Path, target: Path, feeds: Callable[[], Iterator[Feed]], with_activations: bool
) -> None:
    """Without activations, the file is as small, but computes in floats."""
    with quietly(), blaming_onnxruntime("quantise this model"):
        model = _folded(source, target)
        if with_activations:
            model = _with_integer_layers(model, target, feeds)
        else:
            large = [n for n, size in _layers(model.graph) if size >= _FEWEST_WEIGHTS]
            round_weights(model, [n for n in large if n.op_type == "Conv"], feeds(), _LIMIT)
    _store_as_int8(model.graph)
    require_standard({node.domain for node in model.graph.node})
    del model.graph.value_info[:]
    original = onnx.load(source)
    for field in ("opset_import", "metadata_props"):
        model.ClearField(field)
        getattr(model, field).extend(getattr(original, field))
    model.producer_name, model.producer_version = original.producer_name, original.producer_version
    kind = "int8 weights and activations" if with_activations else "int8 weights"
    model.metadata_props.add(key="quantization", value=kind)
    onnx.save(model, target)


def _folded(source: Path, target: Path) -> ModelProto:
    """With BatchNorm folded into the convolutions, and transposes into the weights."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(target), 3
    onnxruntime.InferenceSession(
        source, options, ["CPUExecutionProvider"], disabled_optimizers=["MatMulAddFusion"]
    )
    return onnx.load(target)


def _with_integer_layers(
    model: ModelProto, path: Path, feeds: Callable[[], Iterator[Feed]]
) -> ModelProto:
    """Convolutions get calibrated ranges. Matrix products get each input's own range as they run,
    because a transformer's outliers vary too much from image to image."""
    inner = _inner_layers(model.graph)
    convolutions = [node for node, _ in inner if node.op_type == "Conv"]
    products = [n.name for n, size in inner if n.op_type == "MatMul" and size >= _FEWEST_WEIGHTS]
    if convolutions:
        round_weights(model, convolutions, feeds(), _REDUCED_LIMIT)
        onnx.save(model, path)
        # Its default calibration keeps two numbers of each layer and image, and not the values.
        quantization.quantize_static(
            path,
            path,
            _Reader(feeds()),
            nodes_to_quantize=_with_links(model.graph, {node.name for node in convolutions}),
            op_types_to_quantize=["Conv", "Add", "Relu", "Clip"],
            activation_type=quantization.QuantType.QUInt8,
            **_WEIGHTS,
        )
    if products:
        quantization.quantize_dynamic(
            path, path, ["MatMul"], nodes_to_quantize=products, **_WEIGHTS
        )
    return onnx.load(path)


def _layers(graph: GraphProto) -> list[tuple[NodeProto, int]]:
    """The nodes that multiply by weights, each with their number."""
    sizes = {each.name: math.prod(each.dims) for each in graph.initializer}
    nodes = (node for node in graph.node if node.op_type in _LAYERS)
    return [(node, sizes[node.input[1]]) for node in nodes if node.input[1] in sizes]


def _inner_layers(graph: GraphProto) -> list[tuple[NodeProto, int]]:
    """Without those that read the pixels or give the answer, which are small and sensitive."""
    layers = _layers(graph)
    names = {node.name for node, _ in layers}
    before, after = set[str](), set[str]()  # The values with a layer before them, and after them.
    for node in graph.node:
        if node.name in names or not before.isdisjoint(node.input):
            before.update(filter(None, node.output))
    for node in reversed(graph.node):
        if node.name in names or not after.isdisjoint(node.output):
            after.update(filter(None, node.input))
    return [(n, size) for n, size in layers if n.input[0] in before and n.output[0] in after]


def _with_links(graph: GraphProto, convolutions: set[str]) -> list[str]:
    """Adds the activations and sums between them, or values would go to floats and back."""
    constants, readers = {each.name for each in graph.initializer}, defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)

    def feeds_convolution(node: NodeProto) -> bool:
        return any(
            reader.name in convolutions or (reader.op_type == "Relu" and feeds_convolution(reader))
            for reader in readers[node.output[0]]
        )

    chosen, quantized = [], set[str]()
    for node in graph.node:
        is_next = not quantized.isdisjoint(node.input)
        is_sum = node.op_type == "Add" and constants.isdisjoint(node.input)
        joins = node.op_type in ("Relu", "Clip") or (is_sum and feeds_convolution(node))
        if node.name in convolutions or (is_next and joins):
            chosen.append(node.name)
            quantized.add(node.output[0])
    return chosen


def _store_as_int8(graph: GraphProto) -> None:
    """Shrinks the large weights that are left. A runtime restores them once, when it loads them.

    It would not do so for DequantizeLinear, which it runs in every pass.
    """
    axes = {}
    for node in graph.node:
        is_transposed = any(each.name == "transB" and each.i for each in node.attribute)
        if node.op_type in _LAYERS:
            axes[node.input[1]] = 0 if node.op_type == "Conv" or is_transposed else 1
        elif node.op_type == "Gather":
            axes[node.input[0]] = 0
    nodes, scales = list[NodeProto](), list[Any]()
    for tensor in graph.initializer:
        name, rank = tensor.name, len(tensor.dims)
        is_large = rank > 1 and math.prod(tensor.dims) >= _FEWEST_WEIGHTS
        if name not in axes or not is_large or tensor.data_type != tensor.FLOAT:
            continue
        values, others = numpy_helper.to_array(tensor), (*{*range(rank)} - {axes[name]},)
        scale = np.abs(values).max(others, keepdims=True).clip(min=1e-30) / np.float32(_LIMIT)
        small = np.round(values / scale).astype(np.int8)
        tensor.CopyFrom(numpy_helper.from_array(small, f"{name}.int8"))
        scales.append(numpy_helper.from_array(scale, f"{name}.scale"))
        nodes += [
            helper.make_node("Cast", [f"{name}.int8"], [f"{name}.float"], to=tensor.FLOAT),
            helper.make_node("Mul", [f"{name}.float", f"{name}.scale"], [name]),
        ]
    graph.initializer.extend(scales)
    for place, node in enumerate(nodes):
        graph.node.insert(place, node)
