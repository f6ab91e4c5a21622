"""Any backbone under a decoder, which returns logits at a fraction of the input's size."""

from torch import Tensor, nn

from foveal.data.config import ImageSize
from foveal.errors import InputError
from foveal.models.backbone import Backbone
from foveal.models.dense import DenseModel
from foveal.tasks.segmentation.config import GRID
from foveal.tasks.segmentation.models import light, upernet


class LightSegmenter(DenseModel):
    decode_head: light.LightDecoder

    def __init__(
        self, backbone: Backbone, image_size: ImageSize, num_classes: int, width: int | None
    ) -> None:
        super().__init__(backbone, image_size)
        if max(self.strides) > GRID:
            raise InputError(
                f"The light decoder takes maps with strides up to {GRID}, and this backbone's is "
                f"{max(self.strides)}. Give --segmentation.head upernet."
            )
        width = width or light.WIDTH
        self.decode_head = light.LightDecoder(self.channels, self.strides, num_classes, width)

    def forward(self, images: Tensor, features: list[Tensor] | None = None) -> Tensor:
        return self.decode_head(features or self.tokens(images), images)  # type: ignore[no-any-return]

    def get_classifier(self) -> list[nn.Module]:
        return [self.decode_head.conv_seg, self.decode_head.conv_edges]


class UperNet(DenseModel):
    """In training it returns a dictionary of "logits" and "auxiliary"."""

    decode_head: upernet.UperHead

    def __init__(
        self, backbone: Backbone, image_size: ImageSize, num_classes: int, width: int | None
    ) -> None:
        super().__init__(backbone, image_size)
        channels = self.channels
        if len(channels) < upernet.LEVELS:
            raise InputError(
                f"UperNet needs {upernet.LEVELS} feature maps, and this backbone gives "
                f"{len(channels)}. Give --segmentation.head light."
            )
        width = width or min(upernet.WIDEST, channels[-1])
        is_flat = len(set(self.strides)) == 1
        self.neck = upernet.PyramidNeck(channels[0]) if is_flat else nn.Identity()
        self.decode_head = upernet.UperHead(channels, num_classes, width)
        self.auxiliary_head = upernet.AuxiliaryHead(channels, num_classes, width)

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        maps = self.neck(self.features(images))
        logits: Tensor = self.decode_head(maps)
        return (
            {"logits": logits, "auxiliary": self.auxiliary_head(maps)} if self.training else logits
        )

    def get_classifier(self) -> list[nn.Module]:
        return [self.decode_head.conv_seg, self.auxiliary_head.conv_seg]
