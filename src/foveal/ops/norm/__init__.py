"""RMSNorm (Zhang and Sennrich, 2019), which PyTorch fuses on CUDA but not on the CPU."""

LANES = 16
"""The fused form needs a width that is a multiple of this."""
