"""Layers that the decoders share."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional


class ConvBlock(nn.Module):
    """A convolution, BatchNorm and ReLU, under mmsegmentation's names."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x, bn = self.conv(x), self.bn
        if self.training and x[:, 0].numel() == 1:  # One image, pooled whole, has no variance.
            x = functional.batch_norm(x, bn.running_mean, bn.running_var, bn.weight, bn.bias)
        else:
            x = bn(x)
        return functional.relu(x, inplace=True)


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(x.shape[2:]) == tuple(size):
        return x
    resized: Tensor = functional.interpolate(x, tuple(size), mode="bilinear")
    return resized
