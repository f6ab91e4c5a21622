"""Layouts on disk, image reading, augmentation and the sample stream."""
