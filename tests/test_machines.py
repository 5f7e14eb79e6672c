"""Machines as people have them: old drivers, no compiler, job limits and other encodings. None needs a GPU."""

import gc
import io
import os
import shutil
import subprocess
import sys
from functools import partial

import matplotlib
import numpy as np
import pytest
import torch
from fontTools.ttLib import TTFont
from pretend_card import CPU, CUDA, PretendCard
from references import assert_same_tables, make_data, make_problem
from test_cli_helpers import SCRIPT, SMALL
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import sgdstudy
from sgdstudy import compiled, gpu, readings
from sgdstudy.data import memory
from sgdstudy.per_sample.gradients import widest
from sgdstudy.report import font
from sgdstudy.steppers import groups
from sgdstudy.steppers.base import Stepper
from sgdstudy.steppers.cpu import links
from sgdstudy.steppers.cpu.linear import step
from sgdstudy.steppers.torch_stepper import TorchStepper
from sgdstudy.training import devices, sizing
from sgdstudy.training.study import Study

OLD_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
"""
EACH_DEVICE = """
import runpy, sys
script, *arguments = sys.argv[1:]
for device in ("cpu", "auto", "cuda"):
    sys.argv = [script, *arguments, f"device={device}"]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        print(device, "ends with", end.code)
"""


def test_an_old_driver_and_a_windows_code_page(tmp_path):
    if not (shutil.which("gcc") and sys.platform == "linux" and (torch.version.cuda or "") >= "13"):
        pytest.skip("needs gcc and a CUDA 13 build of torch")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["gcc", "-shared", "-xc", "-", "-o", tmp_path / name], input=OLD_DRIVER.encode(), check=True)
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0", "PYTHONIOENCODING": "cp1252"}
    line = [sys.executable, "-c", EACH_DEVICE, SCRIPT, *SMALL, "optimizer=adam", "report=false"]
    done = subprocess.run(line, env=os.environ | environment, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert "cpu ends with 0" in done.stdout and "auto ends with 0" in done.stdout and "η = " in done.stdout
    assert "CUDA 12.6 build" in done.stdout.partition("cuda ends with Error: device=cuda")[2]
    (said,) = done.stderr.splitlines()
    assert said.startswith("Using the CPU") and "too old" in said


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(gpu, "fault", lambda index: None)


def test_auto_follows_the_rank_and_keeps_sparse_data_on_the_cpu(two_cards, monkeypatch):
    assert Study(make_problem("ridge", sparse=True)).device.type == "cpu"
    assert Study(make_problem("ridge", sparse=True), device="cuda").device == CUDA
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert Study(make_problem("ridge")).device.index == 1


def test_a_card_that_the_build_does_not_cover(two_cards, monkeypatch):
    monkeypatch.setattr(gpu, "fault", lambda index: "no kernel image is available")
    assert devices.resolve_device("auto").type == "cpu"
    with pytest.raises(sgdstudy.InputError, match=r"no kernel image.*compute capability 7\.5"):
        devices.resolve_device("cuda")


@pytest.mark.parametrize("missing", ["compiler", "header", "driver"])
def test_without_a_working_triton_pytorch_steps(missing, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(gpu, "triton_fault", gpu.triton_fault.__wrapped__)
    monkeypatch.delenv("CC", raising=False)
    if missing == "compiler":
        monkeypatch.setenv("PATH", "")
    if missing == "header":
        monkeypatch.setattr(gpu.sysconfig, "get_config_var", lambda name: "/absent")
    assert missing == "driver" or gpu.triton_fault()
    study = Study(make_problem("ridge"), device="cpu", steps=3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        stepper = groups.make_stepper(study.problem.to(CUDA, study.dtype), study.plan, range(2), study.optimizer)
    assert type(stepper) is TorchStepper
    if missing != "driver":
        native = pytest.importorskip("torch.backends.python_native")
        gpu.avoid_broken_triton()
        assert not native.triton.enabled
        native.triton.enabled = True


def test_what_is_measured_does_not_depend_on_the_blocks(monkeypatch):
    train = partial(sgdstudy.train, make_problem("mlp"), steps=1500, seeds=32, dtype="float64", measure_every=100)
    expected, block_ends = train(), sizing.block_ends
    monkeypatch.setattr(sizing, "block_ends", lambda cost, readings, _: block_ends(cost / 1e3, readings, CUDA))
    found = train()
    assert found.summary["curvature"] == expected.summary["curvature"]
    assert list(found.summary["curvature"]) == ["30", "300", "1500"]
    assert_same_tables(found, expected)


@pytest.mark.parametrize(
    ("kind", "optimizer", "seconds"), [("cnn", torch.optim.Adagrad, 3e-4), ("ridge", torch.optim.RMSprop, 1e-4)]
)
def test_a_gpu_does_not_stretch_the_blocks_of_an_eager_loop(two_cards, kind, optimizer, seconds):
    """`seconds` is about what the host needs to start one seed's step."""
    study = Study(make_problem(kind), optimizer=optimizer, steps=50_000, seeds=32, device="cuda")
    assert np.diff([0, *study.block_ends]).max() * 32 * seconds < 2


@pytest.mark.parametrize("form", ["module", "partial", "closure"])
def test_a_loss_follows_the_dtype_and_device(form):
    weight, entropy = torch.tensor([1.0, 2.0, 3.0]), nn.functional.cross_entropy
    loss = {
        "module": nn.CrossEntropyLoss(weight, reduction="none"),
        "partial": partial(entropy, weight=weight, reduction="none"),
        "closure": lambda z, y: entropy(z, y, weight, reduction="none"),
    }[form]
    (X, y), module = make_data("multinomial"), nn.Linear(5, 3)
    problem = sgdstudy.Network(module, X, y, loss=loss)
    expected = entropy(module.double()(torch.tensor(X)), torch.tensor(y), weight.double(), reduction="none").mean()
    for loop in ("blocks", "plain"):
        run = sgdstudy.train(problem, steps=2, seeds=1, dtype="float64", loop=loop)
        assert run.steps["loss"][0] == pytest.approx(expected.item(), rel=1e-12)
    with PretendCard():
        outputs, labels = torch.zeros(4, 3, device=CUDA), torch.zeros(4, dtype=torch.int64, device=CUDA)
        assert problem.summed_loss(outputs, labels).device == CUDA


@pytest.mark.parametrize("settings", [{}, {"optimizer": "adam"}])
def test_a_finished_run_frees_its_steppers_without_a_collection(settings):
    gc.collect()
    gc.disable()
    try:
        sgdstudy.train(make_problem("ridge"), steps=5, **settings)
        assert not [each for each in gc.get_objects() if issubclass(type(each), Stepper)]
    finally:
        gc.enable()


def test_a_wide_cnns_exact_pass_counts_its_per_sample_gradients():
    problem = sgdstudy.CNN(np.zeros((4096, 1, 16, 16), "float32"), np.arange(4096) % 10, hidden=[64, 128, 256, 512])
    problem.device = CUDA
    assert 4 * problem.tile(1)[1] * problem.size < 1e9


def test_memory_is_the_jobs(tmp_path, monkeypatch):
    whole = memory.total_memory()
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert memory.total_memory() == 400 * 2**20 < whole
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_GROUPS", tmp_path / "own")
    for line, name, limit in [("0::", "job/memory.max", 7000), ("4:memory:", "memory/job/memory.limit_in_bytes", 900)]:
        (tmp_path / "own").write_text(f"{line}/job/step\n")
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{limit}\n")
        assert memory.total_memory() == limit


def test_a_run_is_regrouped_for_the_machine_that_resumes_it(tmp_path, monkeypatch):
    train, made = partial(sgdstudy.train, make_problem("ridge"), sgdstudy.schedules.Sqrt(0.1), seeds=6), []
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 3)
        patch.setattr(torch, "set_num_threads", lambda _: None)
        train(steps=10, out=tmp_path, report=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(groups, "make_stepper", lambda *given: made.append(given[2]) or TorchStepper(*given))
    longer = train(steps=20, out=tmp_path, report=False)
    assert made == [range(6)]
    assert_same_tables(longer, train(steps=20, exact_curve=True))


def test_apples_gpus_are_not_asked_for_float64():
    with FakeTensorMode():
        assert [widest(torch.zeros(2, device=name)).dtype for name in ("mps", "cpu")] == [torch.float32, torch.float64]


def test_the_kernel_cache_knows_the_cpu_and_every_frozen_constant(monkeypatch):
    digests = {compiled.digest(step.advance.py_func)}
    monkeypatch.setattr(links, "ROUNDING_ULPS", readings.ROUNDING_ULPS + 1)
    digests.add(compiled.digest(step.advance.py_func))
    monkeypatch.setattr(type(compiled.cpu_target.target_context.codegen()), "magic_tuple", lambda _: "another CPU")
    assert len(digests | {compiled.digest(step.advance.py_func)}) == 3


def test_the_gpu_check_ends_with_a_block_even_with_no_gpu():
    done = subprocess.run([sys.executable, SCRIPT.replace("train.py", "check_gpu.py")], capture_output=True, text=True)
    block = done.stdout.partition("bug report")[2]
    assert done.returncode == 1 and all(word in block for word in ("driver", torch.__version__[:4], "nothing ran"))


MANY_CORES = """
import re, sys, numpy as np, scipy.sparse, sgdstudy, torch
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) // 1024
rng, entries = np.random.default_rng(0), 2_000_000
X = scipy.sparse.csr_array((rng.random(entries), rng.integers(500, size=entries), np.arange(0, entries + 1, 50)))
problem = sgdstudy.Logistic(X, rng.integers(2, size=X.shape[0]))
for cores in (2, 64):
    torch.set_num_threads(cores)
    sgdstudy.train(problem, steps=2, seeds=64, exact_curve=False, device="cpu")
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_64_cores_share_one_copy_of_24_mb_of_rows():
    few, many = map(int, subprocess.check_output([sys.executable, "-c", MANY_CORES]).split())
    assert many - few < 100


def test_the_memory_estimate_counts_the_padding():
    problem = sgdstudy.Logistic(np.random.default_rng(0).normal(size=(200, 1)), np.arange(200) % 20)
    study = Study(problem, optimizer="adam", steps=1, seeds=16, device="cpu")
    (stepper,) = groups.ReplicaGroups(problem, study.plan, study.optimizer, [range(16)], CPU, study.dtype, 16).members
    held = sum(each.nbytes for each in (*stepper.arrays, stepper.kept))
    assert held <= 16 * sizing.replica_bytes(study, 64) * 1.5 < 2 * held


def test_the_cached_font_is_the_same_for_every_style():
    def glyphs(style):
        with matplotlib.rc_context(style):
            return TTFont(io.BytesIO(font.cut())).getTableData("glyf")

    assert glyphs({"font.weight": "bold", "font.style": "oblique"}) == glyphs({})


def test_the_callbacks_load_only_what_they_use():
    code = "import sys, sgdstudy.callbacks; print({'numba', 'sklearn', 'duckdb', 'hydra'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
