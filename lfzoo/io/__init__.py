"""Read light fields and disparity maps, and write files atomically."""
