"""What a user passes to a Trainer. The three meters work in any LightningModule as it stands."""

from sgdstudy.callbacks.meters import GradientNorm, GradientVariance, Meter, Suboptimality
from sgdstudy.callbacks.report import Report

__all__ = ["GradientNorm", "GradientVariance", "Meter", "Report", "Suboptimality"]
