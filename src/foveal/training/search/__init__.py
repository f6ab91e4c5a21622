"""Tries several methods as ordinary runs, within a budget if there is one, and keeps the best."""
