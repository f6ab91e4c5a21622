"""Rounds convolutions' weights so that the errors cancel on real inputs.

As in GPTQ (Frantar et al., 2023), the weights not yet rounded make up for each one's error. The
inputs' second moments are taken as a product of one matrix over channels and one over the
kernel's taps, which takes seconds where the full matrix would take minutes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, numpy_helper

from foveal.inference.export.deployed import Feed

Array: TypeAlias = NDArray[Any]

_DAMPING = 0.01


@dataclass
class Moments:
    """Sums over a layer's inputs."""

    channels: Any = 0.0
    variance: float = 0.0
    covariance: float = 0.0
    """Of horizontal neighbours."""

    def add(self, maps: Array) -> None:
        """Takes (channels, height, width)."""
        rows, centred = maps.reshape(len(maps), -1), maps - maps.mean((1, 2), keepdims=True)
        self.channels = self.channels + rows @ rows.T
        self.variance += float(np.square(centred).sum())
        self.covariance += float((centred[..., 1:] * centred[..., :-1]).sum())

    def taps(self, height: int, width: int) -> Array:
        """The correlation of a kernel's inputs, if it falls by the same factor with each pixel."""
        factor = np.clip(self.covariance / (self.variance or 1), 0, 0.95)
        places = np.indices((height, width)).reshape(2, -1, 1)
        return factor ** np.abs(places - places.mT).sum(0)  # type: ignore[no-any-return]


def round_weights(
    model: ModelProto, layers: list[NodeProto], feeds: Iterable[Feed], limit: int
) -> None:
    """The weights stay floats, on the grid that a quantiser with this `limit` then finds again."""
    weights = {each.name: each for each in model.graph.initializer}
    layers = [node for node in layers if len(weights[node.input[1]].dims) == 4]
    moments = _measure(model, [node.input[0] for node in layers], feeds) if layers else {}
    for name, source in {node.input[1]: node.input[0] for node in layers}.items():
        values = rounded(numpy_helper.to_array(weights[name]), moments[source], limit)
        weights[name].CopyFrom(numpy_helper.from_array(values, name))


def rounded(weight: Array, moments: Moments, limit: int) -> Array:
    """Each filter as multiples of its largest weight over `limit`."""
    filters, channels, height, width = weight.shape
    scale = np.abs(weight).max((1, 2, 3)).clip(min=1e-30) / np.float32(limit)
    exact = np.ascontiguousarray(weight.reshape(filters, channels, -1).transpose(1, 2, 0) / scale)
    is_largest = np.abs(exact) == np.abs(exact).max((0, 1))  # It must stay, as it sets the scale.
    is_grouped = channels != len(moments.channels)
    across = _shares(np.eye(channels) if is_grouped else moments.channels)
    within = _shares(moments.taps(height, width))
    result, errors = np.zeros_like(exact), np.zeros_like(exact)
    for channel, own in enumerate(exact):
        wanted = own - np.tensordot(across[:channel, channel], errors[:channel], 1)
        left = wanted.copy()
        for tap, values in enumerate(left):
            chosen = np.where(is_largest[channel, tap], own[tap], values)
            result[channel, tap] = chosen.round().clip(-limit, limit)
            left[tap + 1 :] -= np.outer(within[tap, tap + 1 :], values - result[channel, tap])
        errors[channel] = wanted - result[channel]
    return (result * scale).transpose(2, 0, 1).reshape(weight.shape)  # type: ignore[no-any-return]


def _shares(moments: Array) -> Array:
    """Row i says how much of weight i's error each later weight takes on."""
    damping = _DAMPING * moments.diagonal().mean() or 1
    upper = np.linalg.cholesky(np.linalg.inv(moments + damping * np.eye(len(moments)))).T
    return (upper / upper.diagonal()[:, None]).astype(np.float32)


def _measure(model: ModelProto, names: list[str], feeds: Iterable[Feed]) -> dict[str, Moments]:
    moments, outputs = {name: Moments() for name in names}, model.graph.output
    count = len(outputs)
    for name in moments.keys() - {each.name for each in outputs}:
        outputs.add(name=name)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    del outputs[count:]
    for feed in feeds:
        for own, batch in zip(moments.values(), session.run([*moments], feed), strict=True):
            for maps in batch:
                own.add(maps)
    return moments
