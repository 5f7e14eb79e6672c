"""Every metric, once. Tables, TensorBoard, the meters and the reports all read this list."""

from typing import NamedTuple

# How often a metric has a value: at each update, at the exactly measured steps, or at the snapshots among those.
UPDATES, MEASURED, SNAPSHOTS = "updates", "measured", "snapshots"
NORM, VARIANCE, GAP = "GradientNorm", "GradientVariance", "Suboptimality"
PART_PREFIX = "variance_in/"  # With the name of a submodule, the column of its part of the variance.
MOST_POINTS = 10_000  # Loggers get every step of a run up to this long.


class Metric(NamedTuple):
    name: str
    title: str
    group: str  # In TensorBoard.
    cadence: str
    meter: str | None  # The callback that logs it. With none, it is always recorded.
    per_seed: bool = True  # Whether it has a standard error, and a column in the seeds' table.
    final: bool = False  # Whether a summary shows its last value.
    optional: bool = False  # Whether only the runs that measure it have its column.

    @property
    def tag(self) -> str:
        return f"{self.group}/{self.name}"


TABLE = (
    Metric("lr", "Step size", "schedule", UPDATES, None, per_seed=False),
    Metric("batch", "Batch size", "schedule", UPDATES, None, per_seed=False),
    Metric("batch_loss", "Batch loss", "objective", UPDATES, GAP),
    Metric("loss", "Loss", "objective", MEASURED, GAP, final=True),
    Metric("suboptimality_estimate", "Suboptimality, from the batch", "objective", UPDATES, GAP),
    Metric("suboptimality", "Suboptimality", "objective", MEASURED, GAP, final=True),
    Metric("averaged_suboptimality", "Suboptimality of the averaged iterate", "objective", SNAPSHOTS, GAP, final=True),
    Metric("distance_sq", "Squared distance to the optimum", "objective", MEASURED, GAP, final=True),
    Metric("batch_grad_norm_sq", "Second moment of the batch gradient", "gradient", UPDATES, NORM),
    Metric("grad_norm_sq", "Squared gradient norm", "gradient", MEASURED, NORM, final=True),
    Metric("variance_estimate", "Gradient variance, from the batch", "variance", UPDATES, VARIANCE),
    Metric("variance", "Gradient variance", "variance", MEASURED, VARIANCE, final=True),
    Metric("batch_variance", "Variance of the batch gradient", "variance", MEASURED, VARIANCE),
    Metric("batch_variance_theory", "Predicted variance of the batch gradient", "variance", MEASURED, VARIANCE),
    Metric("noise_scale", "Noise scale", "variance", MEASURED, VARIANCE, per_seed=False),
    Metric("heldout_loss", "Held-out loss", "heldout", SNAPSHOTS, GAP, final=True),
    Metric("heldout_accuracy", "Held-out accuracy", "heldout", SNAPSHOTS, GAP, final=True),
    Metric("theta_1", "First of two weights", "weights", SNAPSHOTS, None, optional=True),
    Metric("theta_2", "Second of two weights", "weights", SNAPSHOTS, None, optional=True),
    Metric("two_batch_variance", "Variance from two steps", "variance", UPDATES, VARIANCE, False, optional=True),
    Metric("smoothed_noise_scale", "Noise scale over 100 steps", "variance", UPDATES, VARIANCE, False, optional=True),
)
METRICS = {metric.name: metric for metric in TABLE}
PER_SEED = tuple(metric.name for metric in TABLE if metric.per_seed and not metric.optional)
FINALS = tuple(metric.name for metric in TABLE if metric.final)

# For each seed, sums over k < τ: the metric, and the power of η_k that weights it.
RUNNING_SUMS = {
    "sum_suboptimality": ("suboptimality", 0),
    "sum_lr_suboptimality": ("suboptimality", 1),
    "sum_lr_grad_norm_sq": ("grad_norm_sq", 1),
    "sum_lr2_grad_norm_sq": ("grad_norm_sq", 2),
}
