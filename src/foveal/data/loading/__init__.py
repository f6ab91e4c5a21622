"""Datasets of batches, the order of samples, and loader workers."""
