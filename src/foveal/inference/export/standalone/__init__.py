"""The parts of the script beside an export. They may import from foveal only each other."""
