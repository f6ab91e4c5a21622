"""Train your own model, Dataset and loss: find the centre of a bright square."""

import torch
from torch import nn

import foveal


class Squares(torch.utils.data.Dataset):
    def __init__(self, count):
        self.corners = torch.randint(13, (count, 2))

    def __len__(self):
        return len(self.corners)

    def __getitem__(self, index):
        row, column = self.corners[index]
        image = 0.1 * torch.randn(1, 16, 16)  # Fresh noise each epoch, and still resumable.
        image[0, row : row + 4, column : column + 4] += 1
        return image, (self.corners[index] + 2) / 16


class Locate(foveal.Task):
    def loss(self, model, batch):
        images, centres = batch
        return nn.functional.l1_loss(model(images), centres)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 2))
    trainer = foveal.Trainer(model, Locate(), Squares(1024), Squares(128), epochs=5, lr=2e-3)
    run = trainer.fit()
    print(f"Off by {16 * run.metrics['loss']:.2f} pixels on average")
