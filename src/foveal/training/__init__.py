"""A run from its recipe to its summary, for any task."""
