"""What a user passes to a Trainer. The three meters work in any LightningModule as it stands."""

from sgdstudy.callbacks.meters import GradientNorm, GradientVariance, Meter, Suboptimality

__all__ = ["GradientNorm", "GradientVariance", "Meter", "Suboptimality"]
