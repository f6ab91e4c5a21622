"""The selective scan of Mamba (Gu and Dao, 2023). Backends take (batch, length, channels)."""

CHUNK = 32
"""The forward pass saves the state every CHUNK positions; the backward pass recomputes the rest."""
