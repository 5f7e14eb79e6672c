import errno
import os
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hydra.core.config_store import ConfigStore
from test_cli_helpers import (
    BLOCKS,
    SCRIPT,
    SMALL,
    assert_same_tables,
    command,
    start,
    status_of,
    with_callback,
)

import sgdstudy
from sgdstudy.compiled import compiled


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bacth=8", "bacth is not a key. Did you mean batch?"),
        ("-m bacth=1,8", "Did you mean batch?"),
        ("experiment=convex", "experiment is not a key"),
        ("lr=0.1", "Did you mean schedule.lr?"),
        ("shedule=sqrt", "Did you mean schedule?"),
        ("schedule=sqr", "Did you mean sqrt? Choose one of: constant,"),
        ("-m schedule=poly,sqrt schedule.power=1", "It needs schedule=poly."),
        ("cluster.partition=gpu", "It needs cluster=slurm."),
        ("data=_common", "data=_common is not known. Choose one of: breast_cancer,"),
        ("--batch=8", "without dashes, as batch=8."),
        ("batch 8", "'batch' is not a setting"),
        ("data.path=a(b).csv", "two pairs of quotes"),
        ("batch=1,8", "Add -m"),
        ("hydra.run.dir=a,b", """Put it in quotes: 'hydra.run.dir="a,b"'"""),
        ("-m seed=range(1000) batch=range(1,1001)", "has 1,000,000 runs, and the limit is 10,000"),
        ("-m seed=range(1000000000000)", "has over 10,000 runs"),
        ("problem=network", "problem.module._target_ has no value"),
        ("report=maybe", "auto, true, false"),
        ("batch=0", "batch=0 is not allowed"),
        ("data=file data.path=absent.csv hydra.run.dir=a/b/c", "absent.csv"),
        ("problem=ridge loop=plain +trainer.nonsense=1", "Lightning refuses"),
        ("hydra.run.dir=/dev/null/run", "Cannot make the folder"),
        ("-m batch=8,8", "2 runs would share the folder batch=8"),
        ("-m loop=plain trainer=default,ddp", "not possible in a sweep"),
        ("-m cluster=local,slurm", "cluster cannot be swept"),
        ("cluster=local device=cpu cluster.workers=0", "cluster.workers=0 is not allowed"),
        ("cluster=slurm cluster.time=soon", "cluster.time='soon' is not allowed"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(arguments, message, capsys):
    assert message in command(*arguments.split())
    assert capsys.readouterr() == ("", "")
    assert not list(Path().iterdir())


def test_a_missing_launcher_or_sbatch_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs sbatch" in command("-m", "batch=1,8", "cluster=slurm")
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "joblib.yaml")
    assert "pip install hydra-joblib-launcher" in command("-m", "batch=1,8", "cluster=local")


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("bacth=8", 1)])
def test_help_and_a_misspelt_key_import_nothing_heavy(argument, status):
    done = subprocess.run([sys.executable, "-X", "importtime", SCRIPT, argument], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported and not imported & {"torch", "numpy", "pandas"}
    assert done.returncode == status and "Traceback" not in done.stderr
    assert ("data: breast_cancer, " in done.stdout) == (argument == "--help")


def test_the_command_in_the_summary_repeats_the_run():
    Path("my configs/schedule").mkdir(parents=True)
    Path("my configs/schedule/mine.yaml").write_text("_target_: sgdstudy.schedules.Staged\nlr: 0.01\nstages: auto")
    arguments = [*SMALL, "schedule=mine", "schedule.stages=[10, 20]", "report=false", "-cd", "my configs"]
    assert command(*arguments) == 0
    (first,) = Path("outputs").iterdir()
    assert first.name.startswith("ridge-diabetes-mine-b64-")
    python, script, *again = shlex.split(sgdstudy.load(first).summary["command"])
    assert (python, script) == ("python", SCRIPT) and command(*again) == 0
    (second,) = set(Path("outputs").iterdir()) - {first}
    assert_same_tables(second, sgdstudy.load(first))


def test_a_diverged_run_is_a_result(capsys):
    assert command(*SMALL, "schedule.lr=1000", "report=false") == 0
    assert "diverged" in capsys.readouterr().out


def test_a_stopped_run_prints_the_command_that_resumes_it(capsys):
    stopper = with_callback("Signal", numbers="[2]")
    assert command(*BLOCKS, "report=false", 'hydra.run.dir="a b/${now:%f}"', *stopper) == 128 + signal.SIGINT
    said, resume = capsys.readouterr().err.splitlines()
    assert said == "Stopped at step 1,024. To resume:" and resume.startswith(f"python {SCRIPT} ")
    assert command(*(word for word in shlex.split(resume)[2:] if word not in stopper)) == 0
    assert [sgdstudy.load(folder).status for folder in Path("a b").iterdir()] == ["finished"]


def test_slurm_variables_and_stray_checkpoints_are_ignored(monkeypatch):
    for name, value in {"NTASKS": 4, "JOB_ID": 1, "JOB_NAME": "x", "PROCID": 0, "NNODES": 2}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    Path("run").mkdir()
    for folder in (Path(), Path("run")):
        (folder / "hpc_ckpt_1.ckpt").write_text("not ours")
    assert command(*SMALL, "report=false", "hydra.run.dir=run") == 0
    assert len(sgdstudy.load("run").steps) == 61


def test_ddp_alone_makes_one_run_with_the_numbers_of_one_device(tmp_path):
    arguments = [*SMALL, "seeds=1", "loop=plain", "report=false"]
    status = status_of(start(tmp_path / "log", *arguments, "trainer=ddp", GLOO_SOCKET_IFNAME="lo"))
    printed = (tmp_path / "log").read_text()
    assert status == 0 and printed.count("finished") == 1, printed
    (folder,) = Path("outputs").iterdir()
    assert command(*arguments, "hydra.run.dir=one") == 0
    names = ["batch", "batch_loss", "batch_grad_norm_sq", "variance_estimate", "suboptimality"]
    np.testing.assert_allclose(sgdstudy.load(folder).steps[names], sgdstudy.load("one").steps[names], rtol=1e-9)


@pytest.mark.parametrize(
    ("method", "number"),
    [("_CacheLocator.ensure_cache_path", errno.EACCES), ("IndexDataCacheFile._open_for_write", errno.EDQUOT)],
)
def test_kernels_compile_where_no_cache_can_be_written(method, number, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(number, "refused")

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(f"numba.core.caching.{method}", refuse)
    assert compiled(lambda x: 2 * x)(21) == 42


def test_the_wheel_finds_its_configs_from_any_folder(tmp_path):
    pytest.importorskip("setuptools", minversion="70.1")
    root, source = Path(SCRIPT).parents[1], tmp_path / "source"
    for name in ("sgdstudy", "conf"):
        shutil.copytree(root / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"sgdstudy/{name.removeprefix('sgdstudy/')}" for name in wanted} <= set(wheel.namelist())
        wheel.extractall("site")
    run = "import sgdstudy.conf as c; print(c.__file__); from sgdstudy.cli.train import main; main()"
    line = [sys.executable, "-c", run, "cluster=slurm", "--cfg", "job"]
    done = subprocess.run(line, env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(str(tmp_path / "site")) and "partition: null" in done.stdout


@pytest.mark.parametrize("sweep", [[], ["-m"]])
def test_a_path_with_a_comma_is_told_how_to_quote_it(sweep):
    Path("a,b.csv").write_text("x,y\n1,2\n2,5\n3,5\n")
    arguments = [*sweep, *SMALL, "report=false", "data=file"]
    message = command(*arguments, "data.path=a,b.csv")
    assert "-m" not in message and command(*arguments, *shlex.split(message.rpartition(": ")[2][:-1])) == 0
