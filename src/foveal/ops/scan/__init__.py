"""The selective scan of Mamba (Gu and Dao, 2023). Every form takes (batch, length, channels)."""

CHUNK = 32
"""The kernels keep the state at every so many positions, and recompute the rest going back."""
