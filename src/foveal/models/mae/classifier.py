"""The encoder under a head, for fine-tuning."""

from typing import Any

from torch import Tensor, nn

from foveal.models.layers import AttentionHead, linear_head
from foveal.models.mae.encoder import Encoder
from foveal.models.mae.key_maps import to_own_layout


class MeanHead(nn.Module):
    def __init__(self, width: int, eps: float, num_classes: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps)
        self.linear = linear_head(width, num_classes)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.linear(self.norm(tokens[:, 1:].mean(1)))
        return logits


class MaeClassifier(nn.Module):
    """Facebook's form averages the patches and yjh0410's pools them by attention.

    With no classes it is the bare encoder, and returns the features that pre-training gave it.
    """

    def __init__(self, num_classes: int = 1000, **encoder: Any) -> None:
        super().__init__()
        self.encoder = Encoder(**encoder)
        self.num_classes, self.num_features = num_classes, self.encoder.width
        self.classifier: MeanHead | AttentionHead | None = None
        if num_classes and self.encoder.is_facebook:
            self.encoder.norm_layer = nn.Identity()
            self.classifier = MeanHead(self.encoder.width, self.encoder.eps, num_classes)
        elif num_classes:
            self.classifier = AttentionHead(self.encoder.width, self.encoder.heads, num_classes)
        self.feature_info = [
            {
                "module": "encoder",
                "num_chs": self.num_features,
                "reduction": self.encoder.patch_size,
            }
        ]

    def forward(self, images: Tensor) -> Tensor:
        result: Tensor = (self.classifier or self.encoder.pooled)(self.encoder(images))
        return result

    def forward_intermediates(self, images: Tensor, *_: Any, **__: Any) -> list[Tensor]:
        """Returns one feature map: the patches after the last block."""
        patches = self.encoder(images)[:, self.encoder.class_tokens :]
        return [patches.mT.unflatten(2, self.encoder.grid)]

    def get_classifier(self) -> nn.Module:
        return self.classifier.linear if self.classifier else nn.Identity()

    def no_weight_decay(self) -> set[str]:
        """yjh0410's recipe decays its position table."""
        return {"encoder.pos_embed", "encoder.cls_token"} if self.encoder.is_facebook else set()

    def layer_number(self, name: str) -> int:
        return self.encoder.layer_number(name.removeprefix("encoder."))

    def adapt_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Drops the decoder. The pooling layers keep their initial values unless stored."""
        own, stored = self.state_dict(), to_own_layout(stored, "encoder")
        for part in ("weight", "bias"):
            if f"classifier.norm.{part}" in stored:
                stored.setdefault(f"encoder.norm_layer.{part}", stored[f"classifier.norm.{part}"])
        fresh = {
            k: v for k, v in own.items() if k.startswith("classifier.") and ".linear." not in k
        }
        if not fresh.keys() <= stored.keys():
            # A head that was trained on another kind of pooling would give nonsense on this one.
            stored = {k: v for k, v in stored.items() if not k.startswith("classifier.")}
        spare = ("mae_decoder.", "encoder.norm_layer.", "classifier.")
        return fresh | {k: v for k, v in stored.items() if k in own or not k.startswith(spare)}
