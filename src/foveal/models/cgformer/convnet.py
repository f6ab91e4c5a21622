"""One of timm's convolutional nets in Swin's place, with the same language fusion."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from foveal.models.cgformer.fusion import StageFusion, Words


class LanguageAwareConvNet(nn.Module):
    def __init__(self, name: str, text_width: int, fusion_heads: Sequence[int]) -> None:
        import timm

        super().__init__()
        if ":" in name or not timm.is_model(name):
            raise ValueError(f"the backbone must be swin or a timm name, not '{name}'")
        body: Any = timm.create_model(name, features_only=True, out_indices=(-4, -3, -2, -1))
        self.body: Any = body
        is_chain = type(self.body).__name__ == "FeatureListNet"
        if not is_chain or getattr(self.body, "output_fmt", "NCHW") != "NCHW":
            raise ValueError(f"'{name}' is not a chain of convolutional stages, as a ResNet is")
        self.widths: list[int] = body.feature_info.channels()
        self.listeners = nn.ModuleList(
            StageFusion(width, text_width, heads, is_last=stage == 3)
            for stage, (width, heads) in enumerate(zip(self.widths, fusion_heads, strict=True))
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in self.widths)

    def forward(self, images: Tensor, words: Words) -> list[Tensor]:
        x, features = images, list[Tensor]()
        for name, layer in self.body.items():
            x = layer(x)
            if name in self.body.return_layers:
                stage = len(features)
                x, feature = self.listeners[stage](x.permute(0, 2, 3, 1), words)
                features.append(self.norms[stage](feature).permute(0, 3, 1, 2))
                x = x.permute(0, 3, 1, 2)
        return features

    def adapt_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Renames timm's weights, and adds the fusion layers' initial ones."""
        own = self.state_dict()
        # timm flattens the outermost Sequential, so that "stages.0" becomes "stages_0".
        names = {
            f"body.{spelling}": tensor
            for key, tensor in stored.items()
            for spelling in (key, key.replace(".", "_", 1))
        }
        fresh = {key: tensor for key, tensor in own.items() if not key.startswith("body.")}
        return {key: tensor for key, tensor in names.items() if key in own} | fresh
