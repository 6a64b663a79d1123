"""Metrics, evaluation reports and model comparisons."""
