"""Exact per-sample gradient norms of an `nn.Module`, from the backward pass that trains it."""

from sgdstudy.per_sample.audit import audit
from sgdstudy.per_sample.calls import NotExact
from sgdstudy.per_sample.gradients import linear_norms
from sgdstudy.per_sample.norms import SampleNorms

__all__ = ["NotExact", "SampleNorms", "audit", "linear_norms"]
