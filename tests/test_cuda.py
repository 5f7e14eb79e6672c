"""The Triton kernel, and what else can be shown of the CUDA paths with no card at all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from references import assert_same_tables, make_problem

import sgdstudy
from sgdstudy import schedules
from sgdstudy.steppers import groups
from sgdstudy.steppers.cuda.stepper import TritonStepper
from sgdstudy.steppers.torch_stepper import TorchStepper
from sgdstudy.training.study import Study

GROWING = {
    "schedule": schedules.StagedBatch(0.05, [3, 2]),
    "batch": 5,
    "steps": 9,
    "seeds": 3,
    "measure_every": 2,
}


def compare_interpreted_kernel():
    torch.set_num_threads(1)  # The interpreter is not thread-safe.
    for kind, sampling, d in [("ridge", "iid", 5), ("binary", "iid", 200), ("binary", "shuffle", 3)]:
        problem = make_problem(kind, d=d)
        groups.make_stepper = TorchStepper
        expected = sgdstudy.train(problem, sampling=sampling, device="cpu", **GROWING)
        groups.make_stepper = lambda problem, plan, replicas, _: TritonStepper(problem, plan, replicas)
        assert_same_tables(sgdstudy.train(problem, sampling=sampling, device="cpu", **GROWING), expected, 1e-12)


def test_the_triton_kernel_in_the_interpreter():
    """Triton reads TRITON_INTERPRET on import, so this needs a process of its own."""
    pytest.importorskip("triton")
    code = "import test_cuda; test_cuda.compare_interpreted_kernel()"
    subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        check=True,
    )


@pytest.mark.parametrize(
    ("capability", "kind", "sampling", "dtype", "batch", "d"),
    [
        (80, "binary", "iid", "float64", 64, 31),
        (90, "binary", "iid", "float64", 64, 31),
        (90, "ridge", "iid", "float64", 64, 11),
        (90, "binary", "iid", "float64", 64, 64),
        (90, "binary", "iid", "float64", 1, 64),
        (90, "ridge", "distinct", "float32", 8, 64),
    ],
)
def test_the_triton_kernel_compiles(capability, kind, sampling, dtype, batch, d, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from sgdstudy.steppers.cuda.kernel import advance

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    study = Study(make_problem(kind, d=d), sampling=sampling, dtype=dtype, batch=batch, steps=4, device="cpu")
    arguments, constants = TritonStepper(
        study.problem.to(study.device, study.dtype), study.plan, range(2)
    ).launch_arguments(0, 4)
    signature = {name: mangle_type(value) for name, value in arguments.items()} | dict.fromkeys(constants, "constexpr")
    source, options = (
        triton.compiler.ASTSource(advance, signature, constants),
        {"num_warps": TritonStepper.warps(constants)},
    )
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    assert f".target sm_{capability}" in kernel.asm["ptx"]
    (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
    assert " STACK:0 " in subprocess.run(dump, capture_output=True, text=True, check=True).stdout  # Nothing spills.


def test_a_cnns_seeds_together_equal_each_alone():
    X = torch.randn(20, 2, 9, 6, generator=torch.Generator().manual_seed(0))
    problem = sgdstudy.CNN(X, torch.arange(20) % 3, hidden=[3, 4]).to(torch.device("cpu"), torch.float64)
    theta = problem.initial() * torch.tensor([[1.0], [-2.0], [0.5]])
    for rows in (slice(3, 15), torch.arange(30).view(3, 10) % 20):
        torch.testing.assert_close(problem.together(theta, rows)[:3], problem.moments(theta, rows)[:3])


def test_cuda_with_no_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(sgdstudy.InputError, match=r"needs a CUDA GPU.*device=cpu"):
        sgdstudy.train(make_problem("ridge"), device="cuda")
