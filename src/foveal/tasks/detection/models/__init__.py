"""Detectors: a light head on any backbone, or one of Transformers'."""
