"""A grid of ordinary runs: their values, their folder, and the processes that train them."""
