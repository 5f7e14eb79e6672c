"""Exact per-sample gradient norms, read from the autograd graph of the backward pass that trains a model."""

from sgdstudy.errors import NotExact
from sgdstudy.per_sample.gradients import linear_norms
from sgdstudy.per_sample.norms import SampleNorms, audit

__all__ = ["NotExact", "SampleNorms", "audit", "linear_norms"]
