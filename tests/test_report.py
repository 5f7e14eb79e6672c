import json
import os
import re
import shutil
import subprocess

import pytest
from references import make_problem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sgdstudy
from sgdstudy import schedules
from sgdstudy.report.comparison import sweep_sections
from sgdstudy.report.layout import mathematics
from sgdstudy.report.pages import write_sweep_report
from sgdstudy.report.pooling import pools
from sgdstudy.runs.sweep import announce

HOSTILE = "<script>document.title='x'</script> $\\bad{$ 名"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    problem = make_problem("ridge")
    problem.data_settings, problem.data_notes = {"name": HOSTILE}, (HOSTILE,)
    return sgdstudy.train(problem, schedules.Sqrt(), steps=300, out=tmp_path_factory.mktemp("run"), command=HOSTILE)


def test_a_runs_report_is_self_contained(run):
    page = (run.folder / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and not re.search(r'(src|href)="(https?:)?//', page)
    assert page.index("Verdicts") < page.index("<figure>")
    assert all(claim["id"] in page for claim in run.summary["claims"])
    pdfs = re.findall(r'href="(figures/\w+\.pdf)"', page)
    assert len(pdfs) == page.count("<figure>") >= 6
    assert all((run.folder / pdf).read_bytes().startswith(b"%PDF") for pdf in pdfs)
    assert set(re.findall(r'href="#([\w-]+)"', page)) <= set(re.findall(r'id="([\w-]+)"', page))
    assert "figures/suboptimality" in EventAccumulator(str(run.folder / "tensorboard")).Reload().Tags()["images"]


def test_the_report_in_a_browser(run, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    drawn = "[...document.images].filter(image => image.naturalWidth > 500).length"
    probe = f"<script>onload = () => document.body.dataset.seen = {drawn}</script>"
    (tmp_path / "page.html").write_text((run.folder / "report.html").read_text() + probe)
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        browser,
        *flags.split(),
        *root,
        f"--user-data-dir={tmp_path / 'profile'}",
        (tmp_path / "page.html").as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert f'data-seen="{page.count("<figure>")}"' in page and "<title>ridge on &lt;script" in page


def test_plot_draws_the_measurement_with_its_theory(run):
    figure = sgdstudy.plot(run)["suboptimality"]
    axes = figure.axes[0]
    lines = {line.get_label(): line for line in axes.lines}
    assert {"measured", "predicted (exact)", "slope −0.5"} <= lines.keys()
    assert lines["measured"].get_ydata()[-1] == run.final("suboptimality")[0]
    assert axes.get_xscale() == axes.get_yscale() == "log" and axes.get_xlabel() and axes.get_ylabel()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_mathematics():
    assert (
        mathematics("L_max η_{T−1} τ^a < grad_norm") == "L<sub>max</sub> η<sub>T−1</sub> τ<sup>a</sup> &lt; grad_norm"
    )


def make_sweep(folder, grid, **settings):
    """`grid` lists each run's swept values, and its arguments to `train`."""
    announce(
        folder,
        {str(i): {k: str(v) for k, v in values.items()} for i, (values, _) in enumerate(grid)},
        "command",
    )
    problem = make_problem("ridge")
    for i, (_, own) in enumerate(grid):
        sgdstudy.train(problem, out=folder / str(i), report=False, logger=False, **settings, **own)
    return sgdstudy.load(folder)


def test_a_batch_sweep_shows_the_law_and_pools_seeds(tmp_path):
    grid = [({"batch": b, "seed": seed},) * 2 for b in (2, 8, 32) for seed in (0, 1)]
    sweep = make_sweep(tmp_path, grid, steps=1500, seeds=16)
    found = pools(sweep)
    assert [pool.gaps.shape[1] for pool in found] == [32] * 3
    assert found[0].final[0] == pytest.approx(sweep.table["suboptimality"][:2].mean())
    charts = {chart.name: chart for section in sweep_sections(sweep) for chart in section.charts}
    slopes = [
        float(re.search(r"slope −([\d.]*\d)", charts[name].caption)[1]) for name in ("batch_variance", "floor_per_lr")
    ]
    assert slopes[0] == pytest.approx(1, abs=0.03) and slopes[1] == pytest.approx(1, abs=0.25)
    assert {"curves_1_by_steps", "curves_1_by_samples"} <= sgdstudy.plot(sweep).keys()


def test_a_step_sweep_compares_schedules_at_their_best(tmp_path):
    kinds = {"constant": schedules.Constant, HOSTILE: schedules.Inverse}
    steps = {"constant": (1e-4, 0.02, 0.3, 50), HOSTILE: (1e-4, 0.02)}
    grid = [
        ({"schedule": name, "schedule.lr": lr}, {"schedule": kinds[name](lr)}) for name in kinds for lr in steps[name]
    ]
    sweep = make_sweep(tmp_path, grid, steps=500, batch=4, seeds=8)
    best, other = sweep_sections(sweep)[0].table[1:]
    assert (best[0], best[1], best[3]) == ("schedule=constant", "0.02", "")
    assert other[3] == "On the grid's edge: add larger steps."
    write_sweep_report(sweep)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "diverged" in page


def test_summary_is_strict_json(run):
    assert json.loads((run.folder / "summary.json").read_text(), parse_constant=pytest.fail) == run.summary


def test_a_best_step_past_the_optimum_is_not_told_to_grow(tmp_path):
    grid = [({"schedule.lr": lr}, {"schedule": schedules.Constant(lr)}) for lr in (1e-5, 1e-4, 0.1)]
    settings = {"steps": 500, "batch": 4, "seeds": 32}
    sweep = make_sweep(tmp_path, grid, **settings)
    (row,) = sweep_sections(sweep)[0].table[1:]
    assert row[1] == "0.1" and row[3].endswith("try steps between 0.0001 and 0.1.")
    between = sgdstudy.train(make_problem("ridge"), schedules.Constant(0.02), **settings)
    assert between.final("suboptimality")[0] < sweep.table["suboptimality"].min() / 2
