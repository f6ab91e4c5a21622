"""Learning from a trained model: the teacher, unlabelled images, and `foveal distill`."""
