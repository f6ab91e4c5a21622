"""`foveal export`: a model as a file that runs without foveal, and a script that runs it."""
