"""Run the CUDA tests, the 1/b law and the GPU benchmark, and end with a block for a bug report."""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import torch

from sgdstudy import InputError, gpu
from sgdstudy.training.devices import resolve_device

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("sgdstudy", "torch", "triton", "lightning", "numba", "jax")


def run(*arguments: str) -> tuple[bool, list[str]]:
    """Whether it passed, and its lines, which are also shown as they come."""
    lines = []
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    return process.returncode == 0, lines


def machine() -> list[str]:
    card = "none found"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
        card = subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    installed = {each.name: each.version for each in distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES)
    return [
        f"card, capability, driver: {card}",
        f"versions: Python {platform.python_version()}, CUDA {torch.version.cuda}, {versions}",
        f"Triton: {gpu.triton_fault() or 'can compile'}",
    ]


def checks() -> tuple[bool, list[str]]:
    try:
        resolve_device("cuda")
    except InputError as error:
        return False, [f"nothing ran: {error}"]
    tested, lines = run("-m", "pytest", "-q", "-m", "gpu")
    results = [f"tests: {lines[-1] if lines else 'crashed'}"]
    with tempfile.TemporaryDirectory() as folder:
        law, _ = run("scripts/reproduce.py", "experiment=batch_variance", "device=cuda", f"hydra.run.dir={folder}")
        path = Path(folder, "results.json")
        problems = json.loads(path.read_bytes())["batch_variance"]["problems"] if path.exists() else {}
    slopes = ", ".join(f"{label.split()[0]} {found['middle']['slope']:.3f}" for label, found in problems.items())
    results.append(f"1/b law: {'passed' if law else 'FAILED'}; slopes {slopes or 'none'}")
    timed, lines = run("scripts/benchmark.py", "gpu")
    results += [f"benchmark: {'ran' if timed else 'FAILED'}", *(line for line in lines if line.startswith("|"))]
    return tested and law and timed, results


if __name__ == "__main__":
    passed, found = checks()
    print("\n----- Paste this into a bug report -----", *machine(), *found, "-" * 40, sep="\n")
    sys.exit(not passed)
