"""`foveal push`: a model folder without the user's traces, its card, and the upload."""
