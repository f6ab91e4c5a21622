"""Decoding images and masks, and the cache of decoded images."""
