"""The mask of the object that a sentence refers to."""
