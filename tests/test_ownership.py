"""No command changes a file that the product did not write, or gives a changed objective the old run."""

import copy
import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from references import make_data, make_problem
from test_cli_helpers import SMALL, command
from test_experiments import reproduce
from torch import nn

import sgdstudy
from sgdstudy import InputError, schedules
from sgdstudy.cli import report

RUN = [*SMALL, "hydra.run.dir=p"]
SWEEP = ["-m", *SMALL, "batch=2,4", "hydra.sweep.dir=p"]
SADDLE = ["experiment=saddle", "experiment.steps=20", "experiment.seeds=8"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def put(name, text="mine"):
    Path("p", name).parent.mkdir(parents=True, exist_ok=True)
    Path("p", name).write_text(text)


def assert_refused(arguments, *words):
    before, message = everything(), command(*arguments)
    assert all(word in message for word in words) and everything() == before


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        *((RUN, name) for name in ("checkpoint.pt", "report.html", "summary.json", "steps.parquet", "seeds.parquet")),
        *(
            (RUN, name)
            for name in ("figures/suboptimality.pdf", "figures", "tensorboard", ".lock", "views.json", "trials.npy")
        ),
        ([*RUN, "loop=plain", "seeds=1", "+trainer.nonsense=1"], "checkpoint.pt"),
        *((SWEEP, name) for name in ("runs.csv", "report.html", "sweep.json", "figures/curves_1_by_steps.pdf")),
        *((SWEEP, name) for name in ("batch=4/error.txt", "batch=4/checkpoint.pt")),
    ],
)
def test_a_file_in_the_way_is_named_and_nothing_is_touched(arguments, name):
    put(name)
    assert_refused(arguments, f"{name} is in the way")


@pytest.mark.parametrize("name", ["results.json", "report.html", "figures/saddle_gap.pdf"])
def test_experiments_refuse_too(name):
    put(name)
    before = everything()
    with pytest.raises(InputError, match=f"{name} is in the way"):
        reproduce(Path("p"), *SADDLE)
    assert everything() == before


def test_experiments_may_be_repeated_but_not_dropped():
    reproduce(Path("p"), *SADDLE)
    assert list(reproduce(Path("p"), *SADDLE)[1]) == ["saddle"]
    with pytest.raises(InputError, match="holds saddle, which would be lost"):
        reproduce(Path("p"), "experiment=divergence")
    assert_refused(RUN, "holds experiments")


def set_aside(folder="p"):
    """The content of each file that was moved, by its former name."""
    paths = (path for path in Path(folder).glob("set-aside/*/**/*") if path.is_file())
    return {path.relative_to(folder).as_posix().split("/", 2)[2]: path.read_bytes() for path in paths}


def test_unrelated_files_stay_and_an_edited_view_is_set_aside(monkeypatch):
    names = ["slurm-1.out", ".download.part", ".summary.json.1.0.part", "figures/mine.pdf", "results.json", "runs.csv"]
    for name in names:
        put(name)
    assert command(*RUN) == command(*RUN, "steps=70") == 0
    assert set_aside() == {}

    put("figures/suboptimality.pdf", "restyled")
    assert command(*RUN, "steps=80") == 0
    put("report.html", "with notes")
    monkeypatch.setattr(sys, "argv", ["sgdstudy-report", "p"])
    report.main()
    assert set_aside() == {"figures/suboptimality.pdf": b"restyled", "report.html": b"with notes"}
    assert "80 steps" in Path("p/report.html").read_text()
    assert {Path("p", name).read_text() for name in names} == {"mine"}


@pytest.mark.parametrize("arguments", [RUN, SWEEP])
def test_a_copy_without_hidden_files_and_with_other_line_ends_knows_its_views(arguments):
    assert command(*arguments) == 0
    shutil.move("p", "first")
    shutil.copytree("first", "p", ignore=shutil.ignore_patterns(".*"))
    for path in (path for path in Path("p").rglob("*") if path.suffix in (".html", ".csv", ".json")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    figure = next(Path("p/figures").iterdir())
    figure.write_text("restyled")
    assert command(*arguments, "steps=70") == 0
    assert set_aside() == {f"figures/{figure.name}": b"restyled"}


def test_a_sweep_keeps_its_folder_and_a_table_with_notes():
    assert command(*SWEEP) == 0
    assert_refused(RUN, "holds a sweep")
    noted = Path("p/runs.csv").read_bytes() + b"my note\n"
    Path("p/runs.csv").write_bytes(noted)
    assert command(*SWEEP) == 0
    assert set_aside() == {"runs.csv": noted}


def test_the_views_of_an_older_sweep_are_set_aside(monkeypatch):
    shutil.copytree(Path(__file__).parent / "folders/sweep", "p")
    views = {
        name: Path("p", name).read_bytes() for name in ("runs.csv", "report.html", "figures/curves_1_by_steps.pdf")
    }
    monkeypatch.setattr(sys, "argv", ["sgdstudy-report", "p"])
    report.main()
    assert set_aside() == views


def test_a_run_that_goes_on_without_a_report_leaves_no_stale_one():
    assert command(*RUN) == 0
    put("figures/suboptimality.pdf", "restyled")
    assert command(*RUN, "steps=70", "report=false") == 0
    assert not Path("p/report.html").exists()
    assert list(Path("p/figures").iterdir()) == []
    assert set_aside() == {"figures/suboptimality.pdf": b"restyled"}


def test_a_run_keeps_its_folder_even_without_its_summary():
    arguments = [*RUN, "report=false"]
    assert command(*arguments) == 0
    assert_refused(SWEEP, "holds a single run")
    pd.read_parquet("p/steps.parquet").assign(mine=1).to_parquet("p/steps.parquet")
    assert_refused([*arguments, "steps=70"], "steps.parquet is in the way")
    Path("p/summary.json").unlink()
    assert_refused(arguments, "steps.parquet is in the way")


class Net(nn.Module):
    def __init__(self, gain=1.0, frozen=0.5, cap=1e9):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.gain, self.cap = nn.Linear(5, 4), nn.Linear(4, 3), gain, cap
        self.first.requires_grad_(False).bias.fill_(frozen)

    def forward(self, x):
        return self.last(self.gain * self.first(x).tanh()).clamp(-self.cap, self.cap)


def train(module, steps=30, **options):
    problem = sgdstudy.Network(module, *make_data("multinomial"), **options)
    return sgdstudy.train(problem, schedules.Constant(0.5), steps=steps, seeds=2, out="p", report=False, device="cpu")


@pytest.mark.parametrize(
    ("module", "options"),
    [
        ({}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.3)}),
        ({"gain": 1.01}, {}),
        ({"frozen": 0.4}, {}),
        ({"cap": 1.6}, {}),  # No output reaches it at θ_0.
    ],
)
@pytest.mark.parametrize("status", ["finished", "interrupted"])
def test_a_changed_objective_is_refused(module, options, status):
    first = train(Net(), loss=nn.CrossEntropyLoss())
    put("summary.json", json.dumps(json.loads(Path("p/summary.json").read_text()) | {"status": status}))
    with pytest.raises(InputError, match="another objective"):
        train(Net(**module), **{"loss": nn.CrossEntropyLoss()} | options)
    longer = train(Net(), 40, loss=lambda z, y: nn.functional.cross_entropy(z, y))  # The same under another name.
    assert longer.steps["loss"][30] == pytest.approx(first.steps["loss"][30])


def test_a_subclass_is_audited_and_differentiated_as_it_is_written():
    class Centred(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    def with_layer(layer):
        class Mine(sgdstudy.MLP):
            def layers(self, shape, classes):
                return [nn.Linear(shape[0], 6), copy.deepcopy(layer), nn.Linear(6, classes)]

        return Mine(*make_data("multinomial"), hidden=[6])

    with pytest.raises(InputError, match="the samples mix"):
        sgdstudy.train(with_layer(Centred()), steps=2)
    problem = with_layer(nn.Softplus())
    twin = sgdstudy.Network(problem.module, problem.X, problem.y)
    ours, theirs = (sgdstudy.train(each, steps=5, seeds=2).final("variance") for each in (problem, twin))
    assert ours == theirs and make_problem("mlp").built_in and not problem.built_in
