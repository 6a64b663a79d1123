"""Segmentation results, and their visualisation and files."""
