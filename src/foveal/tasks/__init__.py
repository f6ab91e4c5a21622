"""What a batch means: losses, scores and predictions."""
