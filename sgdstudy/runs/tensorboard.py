"""TensorBoard's event files, written in whole blocks of rows.

Lightning's own logger takes a call and an event for each number, which would cost far more than the run.
"""

import re
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard import summary as summaries

from sgdstudy.metrics import METRICS, PER_SEED
from sgdstudy.runs.disk import writing

BANDS = {name: (f"within_2_sem/{name}/lower", f"within_2_sem/{name}/upper") for name in PER_SEED}
GLANCE = "at_a_glance"  # The first group by the alphabet, which is the one that opens.
OURS = "events.out.tfevents.*.sgdstudy"
SETTINGS = (
    "schedule",
    "schedule.lr",
    "batch",
    "optimizer",
    "problem",
    "data",
    "problem.l2",
    "sampling",
    "steps",
    "seeds",
    "seed",
)
GROUPS = ("schedule", "optimizer", "problem", "data", "other")


def shared_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    """One run fixes the columns of HParams, and its charts drop a run that lacks one. So every run has the same."""
    found = {key: settings.get(key, "") for key in SETTINGS}
    options: dict[str, list[str]] = {group: [] for group in GROUPS}
    for key in sorted(settings.keys() - SETTINGS):
        group, _, option = key.partition(".")
        options[group if group in GROUPS else "other"].append(f"{option if group in GROUPS else key}={settings[key]}")
    return found | {f"{group}.options": ", ".join(each) or "none" for group, each in options.items()}


def framed(event: Event) -> bytes:
    """A TFRecord: the length and the event, each followed by its masked CRC-32C."""
    data = event.SerializeToString()
    parts = []
    for part in (struct.pack("<Q", len(data)), data):
        crc = crc32c(part)
        parts += [part, struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)]
    return b"".join(parts)


class TensorBoard:
    """Events are a view of the tables, so a resumed run writes them afresh and no step is doubled."""

    def __init__(self, folder: Path, run_name: str) -> None:
        """TensorBoard names a run after the folder of its events."""
        super().__init__()
        self.folder, self.run_name = Path(folder), re.sub(r"[^\w.-]+", "_", run_name)[:80]
        self.path: Path | None = None
        self.finals = ["suboptimality", "loss", "grad_norm_sq"]  # For HParams, which draws no run that lacks one.

    def append(self, records: list[bytes]) -> None:
        with writing(self.folder):
            if self.path is None:
                (self.folder / self.run_name).mkdir(parents=True, exist_ok=True)
                for old in [*self.folder.glob(OURS), *(self.folder / self.run_name).glob(OURS)]:
                    old.unlink()
                self.path = self.folder / self.run_name / f"events.out.tfevents.{time.time():.6f}.sgdstudy"
                records = [framed(Event(wall_time=time.time(), file_version="brain.Event:2")), *records]
            with open(self.path, "ab") as file:
                file.writelines(records)

    def log_summary(self, summary: Summary, step: int = 0) -> None:
        self.append([framed(Event(wall_time=time.time(), step=step, summary=summary))])

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        given = {key: value for key, value in dict(params).items() if value is not None}
        if not given:
            return
        settings = {k: v if isinstance(v, int | float) else str(v) for k, v in shared_keys(given).items()}
        experiment, start, _ = summaries.hparams(settings, {METRICS[name].tag: 0 for name in self.finals})
        described = experiment.value[0].metadata.plugin_data
        content = HParamsPluginData.FromString(described.content)
        for column in content.experiment.hparam_infos:
            column.differs = column.name in SETTINGS[:5]  # These come first, and five are shown by default.
        described.content = content.SerializeToString()
        self.log_summary(experiment)
        self.log_summary(start)

    def log_layout(self, names: list[str], theory: dict[str, list[str]]) -> None:
        """The Custom Scalars tab: each mean in its band, and each metric beside its theory."""
        layout = {
            "Measured beside theory": {
                name: ["Multiline", [f"^{tag}$" for tag in tags]] for name, tags in theory.items()
            },
            "Mean ± 2 standard errors": {
                METRICS[name].title: ["Margin", [METRICS[name].tag, *BANDS[name]]] for name in names
            },
        }
        self.log_summary(summaries.custom_scalars({title: charts for title, charts in layout.items() if charts}))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.log_rows(np.array([step or 0]), {tag: np.array([float(v)]) for tag, v in metrics.items()})

    def log_rows(self, steps: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        """One event for each step, without its NaNs. Steps with the same tags reuse one message."""
        if not columns:
            return
        tags, table = list(columns), np.column_stack(list(columns.values()))
        known, now = ~np.isnan(table), time.time()
        messages: dict[bytes, tuple[Event, list[Any]]] = {}
        records = []
        for step, row, present in zip(steps.tolist(), table, known, strict=True):
            if (pattern := present.tobytes()) not in messages:
                event = Event(wall_time=now)
                messages[pattern] = (
                    event,
                    [event.summary.value.add(tag=tags[i]) for i in np.flatnonzero(present)],
                )
            event, values = messages[pattern]
            event.step = step
            for value, number in zip(values, row[present].tolist(), strict=True):
                value.simple_value = number
            records += [framed(event)] if values else []
        self.append(records)

    def log_table(self, steps: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        """Rows of a run's table: each mean under its grouped tag, and the band around it."""
        tagged = {metric.tag: columns[name] for name, metric in METRICS.items() if name in columns}
        with np.errstate(invalid="ignore"):
            for name, (lower, upper) in BANDS.items():
                if (error := columns.get(f"{name}_sem")) is not None:
                    tagged[lower], tagged[upper] = columns[name] - 2 * error, columns[name] + 2 * error
        self.log_rows(steps, tagged)

    def log_figures(self, images: dict[str, bytes]) -> None:
        """The first two also stand in the group that TensorBoard shows first."""
        for place, (name, png) in enumerate(images.items()):
            self.log_image(name, png, "figures")
            if place < 2:
                self.log_image(name, png, GLANCE)

    def log_image(self, tag: str, png: bytes, group: str = "figures") -> None:
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
        self.log_summary(Summary(value=[Summary.Value(tag=f"{group}/{tag}", image=image)]))
