"""Reads boxes in the formats that annotation tools write."""
