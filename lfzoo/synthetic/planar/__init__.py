"""A small renderer of planar layers, for the demo and the tests. It reads no file."""
