"""A model that misbehaves on cue, for runs in real processes.

FAULT is "<kind> <rank> <pass> [<detail>]": what happens, on which process, in which of its
training passes. A run under DDP begins with two passes that are thrown away.
"""

import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes, norm=True, dropout=0.1, pause=0.0):
        super().__init__()
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(width, 7, 3, bias=not norm),
                    nn.BatchNorm2d(7) if norm else nn.GroupNorm(1, 7),
                    nn.Tanh(),
                )
                for width in (3, 7)
            )
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(7, num_classes)
        self.pause = pause
        self.passes = 0

    def forward(self, images):
        if self.training:
            self.passes += 1
            time.sleep(self.pause)
            images = self._misbehave(images)
        return self.head(self.dropout(self.blocks(images).mean((2, 3))))

    def _misbehave(self, images):
        kind, rank, first, *detail = os.environ.get("FAULT", "none 0 0").split()
        if int(rank) != (dist.get_rank() if dist.is_initialized() else 0) or self.passes < int(
            first
        ):
            return images
        if kind == "memory" and len(images) > int(detail[0]):
            raise torch.OutOfMemoryError("out of memory")
        if self.passes > int(first):
            return images
        if kind == "signal":
            os.kill(os.getpid(), signal.Signals[detail[0]])
        elif kind == "kill-once" and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "show":
            weight = self.blocks[1][0].weight
            print(f"holds {len(weight.to_local())} of {len(weight)} filters")
        elif kind == "worker":
            multiprocessing.active_children()[0].kill()
        elif kind == "disk":
            time.sleep(0.5)  # Lets the last checkpoint finish.
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(detail[0]),) * 2)
        return images * torch.nan if kind == "nan" else images
