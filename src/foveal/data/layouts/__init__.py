"""The ways in which images and their class labels lie on disk."""
