"""The CUDA paths: first what can be shown with no GPU, and then what needs one."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from references import KINDS, assert_same_tables, make_problem
from torch._subclasses.fake_tensor import FakeTensorMode

import sgdstudy
from sgdstudy import schedules
from sgdstudy.callbacks import GradientNorm, GradientVariance, Suboptimality
from sgdstudy.runs.record import reduce
from sgdstudy.steppers import groups
from sgdstudy.steppers.cuda import graphs
from sgdstudy.steppers.cuda.stepper import TritonStepper
from sgdstudy.steppers.torch_stepper import TorchStepper
from sgdstudy.training import devices
from sgdstudy.training.study import Study

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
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


@pytest.fixture
def pretend_graphs(monkeypatch):
    """A graph that runs its function again, as a real one runs the same kernels on the same memory."""
    monkeypatch.setattr(graphs, "warm_up", lambda function: function())
    monkeypatch.setattr(graphs, "capture", lambda function: function)


@pytest.mark.parametrize(("kind", "optimizer"), [("multinomial", "sgd"), ("mlp", "momentum"), ("cnn", "adam")])
def test_replayed_steps_equal_eager_ones(kind, optimizer, pretend_graphs, monkeypatch):
    def replaying(*arguments):
        stepper = TorchStepper(*arguments)
        stepper.replays = True
        return stepper

    train = partial(sgdstudy.train, make_problem(kind), optimizer=optimizer, dtype="float64", device="cpu", **GROWING)
    eager = train()
    monkeypatch.setattr(groups, "make_stepper", replaying)
    assert_same_tables(train(), eager)


@pytest.mark.parametrize(
    ("kind", "optimizer", "sampling"),
    [
        ("ridge", "sgd", "iid"),
        ("binary", "svrg", "distinct"),
        ("multinomial", "momentum", "shuffle"),
        ("mlp", "adam", "iid"),
    ],
)
def test_a_block_mixes_no_devices_and_reads_nothing_back(kind, optimizer, sampling, pretend_graphs):
    """Fake tensors raise on both."""
    problem = make_problem(kind)
    problem.heldout_data = problem.X, problem.y
    study = Study(problem, optimizer=optimizer, sampling=sampling, device="cpu", **GROWING)
    with FakeTensorMode(allow_non_fake_inputs=True):
        cuda = torch.device("cuda", 0)
        replicas = groups.ReplicaGroups(problem, study.plan, study.optimizer, [range(3)], cuda, study.dtype, 3)
        (stepper,), readings, metrics = replicas.members, replicas.advance(range(10)), {}
        for meter in (GradientNorm(), GradientVariance(), Suboptimality()):
            metrics |= meter.metrics(readings)
        reduced = reduce(metrics, readings)
        assert {series.values.device.type for series in reduced.values()} == {"cuda"}
        assert ("steps", "heldout_loss") in reduced and ("sums", "sum_lr_grad_norm_sq") in reduced
        with pytest.raises(Exception, match=r"_local_scalar_dense|data-dependent"):
            stepper.theta.sum().item()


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


def test_tf32_is_off_during_a_run_and_put_back():
    cudnn = torch.backends.cudnn
    with devices.running_on(torch.device("cuda", 0)):
        assert (cudnn.conv.fp32_precision, cudnn.allow_tf32, cudnn.deterministic) == ("ieee", False, True)
        with cudnn.flags(enabled=False):  # As a user's forward pass may.
            assert not torch.backends.cuda.matmul.allow_tf32
        assert not cudnn.allow_tf32
    assert (cudnn.conv.fp32_precision, cudnn.allow_tf32, cudnn.deterministic) == ("tf32", True, False)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    ("optimizer", "sampling"),
    [("sgd", "iid"), ("sgd", "shuffle"), ("momentum", "iid"), ("adam", "distinct"), ("svrg", "iid")],
)
@pytest.mark.parametrize("kind", [*KINDS, "sparse", "mlp", "cnn"])
def test_the_gpu_matches_the_cpu_and_itself(kind, optimizer, sampling):
    problem = make_problem("multinomial", sparse=True) if kind == "sparse" else make_problem(kind)
    options = GROWING | {"steps": 60, "optimizer": optimizer, "sampling": sampling, "dtype": "float64"}
    cpu, gpu, again = (sgdstudy.train(problem, device=device, **options) for device in ("cpu", "cuda", "cuda"))
    assert_same_tables(gpu, cpu, 1e-9)
    assert_same_tables(gpu, again, 1e-12 if kind == "sparse" else 0)  # cuSPARSE promises no order of sums.


@pytest.mark.gpu
@needs_gpu
def test_seeds_run_in_groups_when_memory_is_short(monkeypatch):
    train = partial(sgdstudy.train, make_problem("mlp"), device="cuda", dtype="float64", **GROWING)
    whole = train()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 1000))
    assert_same_tables(train(), whole)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    ("kind", "goal"), [("binary", {"steps": 200}), ("mlp", {"steps": 50}), ("ridge", {"target": 0.05})]
)
def test_a_search_finds_the_same_on_the_gpu(kind, goal):
    settings = goal | {"schedule": schedules.Constant(), "batch": 4, "dtype": "float64", "seeds": 8}
    cpu, gpu = (sgdstudy.tune(make_problem(kind), device=each, **settings).summary["best"] for each in ("cpu", "cuda"))
    assert (gpu["lr"], gpu["gap"]) == pytest.approx((cpu["lr"], cpu["gap"]), rel=1e-6)
