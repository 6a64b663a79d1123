"""Simulated light fields with exact labels and disparity."""
