"""Finds wrong labels, near-duplicates and outliers in a data set. It never changes the data."""
