"""The training loop and what keeps it safe. It knows no task and no model."""
