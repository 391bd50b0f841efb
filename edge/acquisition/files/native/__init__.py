"""Readers of native file formats. Each is imported on demand by `formats.read_format`."""
