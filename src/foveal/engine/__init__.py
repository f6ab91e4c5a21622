"""The training loop, with precision, parallelism and checkpoints. It knows no task or model."""
