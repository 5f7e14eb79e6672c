"""A TensorBoard logger that writes whole blocks of rows.

Lightning's own logger takes a call and an event for each number, which would cost far more than the run.
"""

import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google_crc32c import value as crc32c
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary as summaries

from sgdstudy.metrics import METRICS, PER_SEED
from sgdstudy.runs.disk import writing

BANDS = {name: (f"within_2_sem/{name}/lower", f"within_2_sem/{name}/upper") for name in PER_SEED}


def framed(event: Event) -> bytes:
    """A TFRecord: the length and the event, each followed by its masked CRC-32C."""
    data = event.SerializeToString()
    parts = []
    for part in (struct.pack("<Q", len(data)), data):
        crc = crc32c(part)
        parts += [part, struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)]
    return b"".join(parts)


class TensorBoard(Logger):
    """Events are a view of the tables, so a resumed run writes them afresh and no step is doubled."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = Path(folder)
        self.path: Path | None = None

    name = "tensorboard"
    version = ""

    @property
    def save_dir(self) -> str:
        return str(self.folder.parent)

    @rank_zero_only
    def append(self, records: list[bytes]) -> None:
        with writing(self.folder):
            if self.path is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                for old in self.folder.glob("events.out.tfevents.*.sgdstudy"):
                    old.unlink()
                self.path = self.folder / f"events.out.tfevents.{time.time():.6f}.sgdstudy"
                records = [framed(Event(wall_time=time.time(), file_version="brain.Event:2")), *records]
            with open(self.path, "ab") as file:
                file.writelines(records)

    def log_summary(self, summary: Summary, step: int = 0) -> None:
        self.append([framed(Event(wall_time=time.time(), step=step, summary=summary))])

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """With no experiment summary, TensorBoard takes its columns from all the runs, not from one."""
        simple = {k: v if isinstance(v, int | float) else str(v) for k, v in dict(params).items() if v is not None}
        if simple:
            self.log_summary(summaries.hparams(simple, {})[1])

    def log_layout(self, names: list[str], theory: dict[str, list[str]]) -> None:
        """The Custom Scalars tab: each mean in its band, and each metric beside its theory."""
        layout = {
            "Mean ± 2 standard errors": {name: ["Margin", [METRICS[name].tag, *BANDS[name]]] for name in names},
            "Measured beside theory": {
                name: ["Multiline", [f"^{tag}$" for tag in tags]] for name, tags in theory.items()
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

    def log_image(self, tag: str, png: bytes) -> None:
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
        self.log_summary(Summary(value=[Summary.Value(tag=f"figures/{tag}", image=image)]))
