"""The recipe of the disparity network's weights. It uses simulated scenes only."""
