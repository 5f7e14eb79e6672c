"""What the tests of commands, sweeps and resuming share. Jobs import the callbacks from here."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from lightning import Callback
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import sgdstudy
from sgdstudy.cli.train import main
from sgdstudy.signals import stop

SCRIPT = str(Path(__file__).parents[1] / "scripts" / "train.py")
SMALL = ["problem=ridge", "steps=60", "seeds=2", "device=cpu", "measure.exact_curve=false"]
# 256 seeds make a block of 1,024 steps, so this run has five.
BLOCKS = ["problem=ridge", "steps=5000", "seeds=256", "device=cpu", "measure.exact_curve=false"]


def command(*arguments, program=SCRIPT):
    """Run the command in this process. Returns its exit status, or the message that it exits with."""
    with mock.patch.object(sys, "argv", [program, *map(str, arguments)]):
        try:
            main()
        except SystemExit as end:
            return end.code


def run_logged(log, folder, environment, arguments):
    sys.modules["__main__"].__spec__ = None  # DDP then starts the script, and not pytest.
    os.chdir(folder)
    os.environ.update(environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(command(*arguments))


def start(log, *arguments, **environment):
    """Run the command in a process of its own, forked from a server that has imported Lightning."""
    heavy = [f"sgdstudy.{name}" for name in ("training.train", "cli.train", "cli.build", "cli.terminal")]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*heavy, LegacyEventFileLoader.__module__, "sklearn.datasets"])
    process = context.Process(target=run_logged, args=(log, Path.cwd(), environment, arguments))
    process.start()
    return process


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited event never came"
        time.sleep(0.005)


def status_of(process):
    process.join(180)
    if process.is_alive():
        process.kill()
    return process.exitcode


def with_callback(name, **options):
    values = {"_target_": f"{__name__}.{name}", **options}
    return [f"+callbacks.{name}.{key}={value}" for key, value in values.items()]


def assert_same_tables(folder, expected):
    run = sgdstudy.load(folder)
    assert run.status == expected.status == "finished"
    pd.testing.assert_frame_equal(run.steps, expected.steps, check_exact=True)
    pd.testing.assert_frame_equal(run.seeds, expected.seeds, check_exact=True)


def logged(folder, tag):
    """Every (step, value) in the event files, doubles included."""
    paths = sorted(Path(folder).rglob("events.out.*"))
    events = [event for path in paths for event in LegacyEventFileLoader(str(path)).Load()]
    return [(event.step, v.simple_value) for event in events for v in event.summary.value if v.tag == tag]


class Blocks(Callback):
    """Calls `at_block` with the end of each block, in either loop."""

    def on_train_start(self, trainer, module):
        self.rows = module.recorder.record.rows

    def on_train_batch_end(self, trainer, module, *_):
        if module.recorder.record.rows > self.rows:
            self.rows = module.recorder.record.rows
            self.at_block(self.rows, trainer)

    on_train_end = on_train_batch_end


class Signal(Blocks):
    def __init__(self, numbers=(), step=1):
        self.numbers, self.step, self.ends = list(numbers), step, []

    def at_block(self, end, trainer):
        self.ends.append(end)
        while self.numbers and end >= self.step:
            signal.raise_signal(self.numbers.pop(0))


class Crash(Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_start(self, trainer, module):
        if module.study.batch == self.batch:
            raise RuntimeError("the callback broke")


class Witness(Blocks):
    """Notes where each attempt at a run starts and on what. With `hold`, a fresh run waits for a signal."""

    def __init__(self, hold=False):
        self.hold, self.threads = hold, torch.get_num_threads()

    def setup(self, trainer, module, stage):
        self.folder = Path(trainer.default_root_dir).parent

    def at_block(self, end, trainer):
        if trainer.fit_loop.batch_idx:
            return
        start = trainer.lightning_module.start
        seen = {"start": start, "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"), "threads": self.threads}
        seen["job"] = "_".join(os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK"))
        with open(self.folder / "witness", "a") as file:
            print(json.dumps(seen), file=file)
        if self.hold and not start:
            wait_for(lambda: stop.received)


def witnessed(folder):
    path = Path(folder) / "witness"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
