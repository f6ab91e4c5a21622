"""The custom operators of Vision Mamba and InternImage. They need no build step on any device."""

from foveal.ops.dcn.operator import dcnv3
from foveal.ops.scan.operator import selective_scan

__all__ = ["dcnv3", "selective_scan"]
