"""A frozen model whose answers the student learns from."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.config import Preprocessing


class Teacher(nn.Module):
    """Takes the student's normalised images, and answers in the student's class order."""

    columns: Tensor
    gain: Tensor
    offset: Tensor

    def __init__(
        self, model: nn.Module, own: Preprocessing, student: Preprocessing, columns: list[int]
    ) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)
        self.size = own.image_size
        self.filter = "bilinear" if own.interpolation == "bilinear" else "bicubic"
        mean, std, students_mean, students_std = torch.tensor(
            [own.mean, own.std, student.mean, student.std]
        )[:, :, None, None]
        self.register_buffer("columns", torch.tensor(columns))
        self.register_buffer("gain", students_std / std)
        self.register_buffer("offset", (students_mean - mean) / std)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (self.size, self.size):
            images = functional.interpolate(images, self.size, mode=self.filter, antialias=True)
        logits: Tensor = self.model(images * self.gain + self.offset)
        return logits.float().index_select(1, self.columns)
