"""A small convolutional net for images of up to about 64 pixels."""

from torch import Tensor, nn


class SmallCNN(nn.Module):
    """Stages of two 3 x 3 convolutions. Each later stage doubles the width and halves the map."""

    def __init__(
        self, num_classes: int = 10, width: int = 32, depth: int = 3, drop_rate: float = 0.1
    ) -> None:
        super().__init__()
        widths = [3, *(width * 2**stage for stage in range(depth))]
        self.stages = nn.Sequential(
            *(_stage(widths[i], widths[i + 1], pool=i > 0) for i in range(depth))
        )
        self.dropout = nn.Dropout(drop_rate)
        self.head = nn.Linear(widths[-1], num_classes) if num_classes else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.dropout(self.stages(images).mean((2, 3))))
        return logits

    def forward_intermediates(self, images: Tensor, *_: object, **__: object) -> list[Tensor]:
        return [self.stages(images)]

    def get_classifier(self) -> nn.Module:
        return self.head


def _stage(narrow: int, wide: int, pool: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.Conv2d(narrow, wide, 3, padding=1, bias=False),
        nn.BatchNorm2d(wide),
        nn.ReLU(inplace=True),
        nn.Conv2d(wide, wide, 3, padding=1, bias=False),
        nn.BatchNorm2d(wide),
        nn.ReLU(inplace=True),
    )
