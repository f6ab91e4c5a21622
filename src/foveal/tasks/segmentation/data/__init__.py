"""Reads images with a class for each pixel."""
