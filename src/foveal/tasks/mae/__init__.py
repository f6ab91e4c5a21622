"""Predicting the hidden patches of unlabelled images."""
