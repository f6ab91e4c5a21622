"""A loss of your own: cross-entropy, plus a penalty that keeps the logits from drifting.

foveal train --data photos/ --loss examples.own_loss:with_z_loss --mix.mixup 0.2
"""

from torch import Tensor
from torch.nn import functional


def with_z_loss(output: Tensor, target: Tensor) -> dict[str, Tensor]:
    """Return the batch's mean loss under "loss". The other terms are logged in metrics.jsonl.

    Args:
        output: Whatever the model returns: logits here, or the tuple or dictionary of your own.
        target: (batch, classes) probabilities, after label smoothing, Mixup and CutMix.
    """
    logits = output.float()
    cross_entropy = functional.cross_entropy(logits, target)
    z_loss = logits.logsumexp(1).square().mean()
    return {"loss": cross_entropy + 1e-3 * z_loss, "cross_entropy": cross_entropy, "z_loss": z_loss}
