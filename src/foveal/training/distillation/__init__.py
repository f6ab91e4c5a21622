"""Learning from a trained model: unlabelled images, and `foveal distill`."""
