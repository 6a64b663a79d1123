"""The model families. Importing one registers its models, tags and recipes."""

from lfzoo.models import baselines, cmnext, lf_ienet, lf_prism, lfrsnet

__all__ = ["baselines", "cmnext", "lf_ienet", "lf_prism", "lfrsnet"]
