"""One label for each image, or several."""
