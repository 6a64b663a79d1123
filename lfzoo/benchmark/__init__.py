"""Time, peak memory and operator counts, for `lfzoo benchmark`."""
