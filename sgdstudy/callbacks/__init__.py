"""What is measured and logged. The three meters also work in any LightningModule as it stands."""

from sgdstudy.callbacks.meters import GradientNorm, GradientVariance, Meter, Suboptimality
from sgdstudy.callbacks.probe import Probe
from sgdstudy.callbacks.update import Update

__all__ = ["GradientNorm", "GradientVariance", "Meter", "Probe", "Suboptimality", "Update"]
