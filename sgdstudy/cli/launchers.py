"""Where a sweep's runs go: this process, workers on this machine, or Slurm. Hydra's launchers send them."""

import itertools
import multiprocessing
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from omegaconf import DictConfig, OmegaConf

from sgdstudy.cli.launch import select
from sgdstudy.errors import InputError, require_integer
from sgdstudy.signals import stop

OmegaConf.register_new_resolver("gres", lambda gpus: f"gpu:{gpus}" if gpus else None, replace=True)

STOPPED = ""  # The error of a job that was stopped, through no fault of its own.


class Died(str):
    """The error of a job that could not record it."""


class Launcher:
    """This process, one run after another. Each job gets a copy of its launcher."""

    shares_terminal = True

    def launch(self, launcher: Any, jobs: list[list[str]]) -> list[str | None]:
        """Each job's error, or None."""
        return [result.return_value for result in launcher.launch(jobs, initial_job_idx=0)]

    def enter(self) -> None:
        """Called in the job, before its run."""

    def leave(self) -> None:
        """Called in the job, after a signal has stopped its run."""
        raise KeyboardInterrupt


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(itertools.takewhile(lambda name: name and name[0] != "-", listed.split(",")))
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


class Workers(Launcher):
    """joblib's workers, which are spawned, each with its share of the cores and one GPU."""

    seats: ClassVar[list[Any]] = []  # In a worker: the lock that it holds for as long as it lives.

    def __init__(self, config: DictConfig, runs: int) -> None:
        from joblib import cpu_count

        n_jobs = config.hydra.launcher.n_jobs
        asked = n_jobs if n_jobs > 0 else config.get("cluster", {}).get("workers", "auto")
        self.gpus = [] if config.device == "cpu" else visible_gpus()
        workers = (len(self.gpus) or cpu_count()) if asked == "auto" else asked
        self.workers = min(runs, require_integer("cluster.workers", workers, alternative="auto"))
        self.threads = max(1, cpu_count() // self.workers)
        self.parent = os.getpid()
        self.seat_folder = Path(tempfile.gettempdir(), f"sgdstudy-seats-{secrets.token_hex(8)}")
        config.hydra.launcher.n_jobs = self.workers

    def launch(self, launcher: Any, jobs: list[list[str]]) -> list[str | None]:
        from joblib.externals.loky import get_reusable_executor

        def pass_on() -> None:
            for worker in multiprocessing.active_children():
                worker.terminate()  # SIGTERM, on which it saves its run.

        before, stop.pass_on = stop.pass_on, pass_on
        try:
            return super().launch(launcher, jobs)
        except BrokenProcessPool:
            stop.check()
            print(
                "Error: A worker was killed, most often for want of memory, and joblib stopped the others. "
                f"Try fewer than cluster.workers={self.workers}.",
                file=sys.stderr,
            )
            return [STOPPED] * len(jobs)
        finally:  # joblib would keep its idle workers, and their GPU memory, while the report is drawn.
            stop.pass_on = before
            get_reusable_executor(reuse=True).shutdown(kill_workers=True)
            shutil.rmtree(self.seat_folder, ignore_errors=True)

    def enter(self) -> None:
        if os.getpid() == self.parent or self.seats:  # joblib runs a single worker in this process.
            return
        stop.listen()
        threading.Thread(target=self.end_with_parent, daemon=True).start()
        seat = self.take_seat()
        if self.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = self.gpus[seat % len(self.gpus)]
        use_threads(self.threads)

    def take_seat(self) -> int:
        """The lowest number that no living worker has."""
        from filelock import FileLock, Timeout

        self.seat_folder.mkdir(exist_ok=True)
        seat = 0
        while True:
            try:
                self.seats.append(FileLock(self.seat_folder / str(seat), timeout=0).acquire())
                return seat
            except Timeout:
                seat += 1

    def end_with_parent(self) -> None:
        """An orphan would keep its run locked against the command that resumes it."""
        while os.getppid() == self.parent:
            time.sleep(0.5)
        os._exit(1)

    def leave(self) -> None:
        """A worker returns, and skips the runs that it is sent next. An exception would kill the others."""
        if os.getpid() == self.parent:
            super().leave()


class Slurm(Launcher):
    shares_terminal = False

    def __init__(self, config: DictConfig) -> None:
        for key, least in {"time": 2, "width": 1, "cpus": 1, "memory": 1, "requeues": 0}.items():
            if (value := select(config, f"cluster.{key}")) is not None:
                require_integer(f"cluster.{key}", value, least)
        if not shutil.which("sbatch"):
            raise InputError(
                "cluster=slurm needs sbatch, which is not on the PATH. Run this on the cluster's login "
                "node, or use cluster=local."
            )

    def launch(self, launcher: Any, jobs: list[list[str]]) -> list[str | None]:
        import submitit
        from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

        pattern = Path(launcher.params["submitit_folder"])
        earlier = set(pattern.parent.glob("*"))

        def submitted() -> list[str]:
            names = {path.name for path in set(pattern.parent.glob("[0-9]*")) - earlier if path.is_dir()}
            array = [name for name in names if "_" in name] or names
            return sorted(array, key=lambda name: int(name.rpartition("_")[2]))

        def error_of(job_id: str) -> str | None:
            job: Any = submitit.SlurmJob(pattern, job_id)
            try:
                return job.results()[0].return_value
            except UncompletedJobError:
                return Died(f"Slurm job {job_id} ended as {job.state}. Its log is {job.paths.stdout}.")

        print(f"Submitting to Slurm, and waiting. The jobs' logs go to {pattern.parent}.", flush=True)
        try:
            with stop.interruptible():
                try:
                    return super().launch(launcher, jobs)
                except (FailedJobError, FailedSubmissionError, UncompletedJobError) as error:
                    if not submitted():
                        remove_new(pattern.parent, earlier)
                        raise InputError(
                            f"Slurm refused the jobs: {' '.join(str(error).split())} "
                            "Check cluster.partition, .account, .gpus, .cpus and .memory against `sinfo`."
                        ) from None
                # Hydra gives up at the first job that dies, while the others still run.
                return [error_of(job_id) for job_id in submitted()]
        except KeyboardInterrupt:
            for job_id in submitted()[:1]:
                print(
                    f"The jobs go on. To stop them: scancel {job_id.partition('_')[0]}",
                    file=sys.stderr,
                )
            raise

    def enter(self) -> None:
        if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
            use_threads(int(cores))

    def leave(self) -> None:
        """The run is saved. Exit with no result, so that the sweep waits for a job that is requeued."""
        if stop.signal == signal.SIGUSR2:
            signal.raise_signal(signal.SIGUSR2)  # submitit's handler requeues the job.
        sys.exit(stop.status)


def remove_new(folder: Path, earlier: set[Path]) -> None:
    """Take back the files of a submission that Slurm refused."""
    with suppress(OSError):
        for path in set(folder.glob("*")) - earlier:
            path.unlink()
        folder.rmdir()


def use_threads(count: int) -> None:
    """For the libraries that are loaded and for those that are still to come."""
    for name in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{name}_NUM_THREADS"] = str(count)
    import torch
    from threadpoolctl import threadpool_limits

    threadpool_limits(count)
    torch.set_num_threads(count)


def choose_launcher(config: DictConfig, runs: int) -> Launcher:
    launcher = config.hydra.launcher._target_
    if launcher.endswith(".JoblibLauncher"):
        return Workers(config, runs)
    return Slurm(config) if launcher.endswith(".SlurmLauncher") else Launcher()
