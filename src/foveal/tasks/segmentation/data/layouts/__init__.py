"""The ways that masks and outlines lie on disk, each giving a Source."""
