"""The recipe, the options of the other commands, and the files that store them."""
