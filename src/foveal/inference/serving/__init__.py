"""`foveal serve`: a model behind HTTP. `listener` and `options` need no extra."""
