import base64
import html
import json
import re

import numpy as np
import pytest
from references import make_problem
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sgdstudy
from sgdstudy import schedules
from sgdstudy.metrics import METRICS
from sgdstudy.report.answer import run_lead
from sgdstudy.report.charts import Chart, Line, draw
from sgdstudy.report.comparison import sweep_sections
from sgdstudy.report.layout import mathematics
from sgdstudy.report.names import NAMES
from sgdstudy.report.numbers import in_one_style, number, with_error
from sgdstudy.report.pooling import pools
from sgdstudy.report.sweep_page import write_sweep_report
from sgdstudy.runs.sweep import announce

HOSTILE = "<script>document.title='x'</script> $\\bad{$ 名"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    problem = make_problem("ridge")
    problem.data_settings, problem.data_notes = {"name": HOSTILE}, (HOSTILE,)
    return sgdstudy.train(problem, schedules.Sqrt(), steps=300, out=tmp_path_factory.mktemp("run"), command=HOSTILE)


def visible(folder):
    page = (folder / "report.html").read_text()
    return html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2]))


def events(folder):
    (path,) = (folder / "tensorboard").iterdir()
    return EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload()


def test_a_runs_report_is_self_contained(run):
    page = (run.folder / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert set(re.findall(r'href="#([\w-]+)"', page)) <= set(re.findall(r'id="([\w-]+)"', page))
    pdfs = re.findall(r'download="(\w+\.pdf)" href="data:application/pdf;base64,([^"]+)"', page)
    assert len(pdfs) == page.count("<figure>") >= 6
    assert all((run.folder / "figures" / name).read_bytes() == base64.b64decode(content) for name, content in pdfs)


def test_a_runs_page_has_plain_names_and_one_style_of_number(run):
    text, claims = visible(run.folder), run.summary["claims"]
    assert text.index("How fast") < text.index("The run") < text.index("What the theory says")
    assert {claim["id"] for claim in claims} <= NAMES.keys()
    assert all(NAMES[claim["id"]] in text for claim in claims if claim["verdict"] != "not_applicable")
    keys = [key for key in (*NAMES, *METRICS) if "-" in key or "_" in key]
    assert not [key for key in keys if re.search(rf"(?<![\w-]){key}(?![\w-])", text)]
    assert not re.findall(r"\de[+-]\d", text)


@pytest.mark.parametrize(
    ("kind", "settings", "tone", "words"),
    [
        ("binary", {"steps": 2000}, "good", "noise allows"),
        ("ridge", {"batch": "full", "steps": 3000}, "good", "Converged"),
        ("ridge", {"schedule": schedules.Constant(1e-7)}, "bad", "Did not converge"),
        ("ridge", {"schedule": schedules.Constant(9.0)}, "bad", "Failed"),
        ("mlp", {"schedule": schedules.Constant(30.0)}, "bad", "Failed"),
        ("mlp", {"schedule": schedules.Constant(1e-4)}, "bad", "Did not converge"),
    ],
)
def test_the_lead_says_how_it_ended(kind, settings, tone, words):
    lead = run_lead(sgdstudy.train(make_problem(kind), **{"steps": 200, "batch": 4} | settings))
    assert lead.tone == tone and words in lead.verdict


def test_the_measured_rate_stands_beside_the_predicted_one(run):
    tile = next(tile for tile in run_lead(run).tiles if tile.label == "How fast")
    gaps = run.steps[["suboptimality", "expected_suboptimality"]]
    measured, predicted = (gaps <= gaps.iloc[0] / 100).idxmax()
    assert tile.value == f"100 times lower by step {measured}" and f"Predicted: step {predicted}." in tile.note


def test_claims_that_do_not_apply_share_a_line(tmp_path):
    run = sgdstudy.train(make_problem("mlp"), optimizer="adam", steps=300, out=tmp_path)
    text, L = visible(tmp_path), max(run.constants["L"], *run.summary["curvature"].values())
    assert (tmp_path / "report.html").read_text().count("<tr>") < 8
    assert "does not promise a low loss" in text and f"L ≈ {L:.3g}" in text


def test_numbers():
    assert [number(each) for each in (812.0, 0.003, 2.06e-5, -1.5e7, 0.0, 999.9)] == [
        "812",
        "0.003",
        "2.06×10⁻⁵",
        "−1.5×10⁷",
        "0",
        "1,000",
    ]
    pairs = (812.0, 130.0), (2.06e-5, 1.1e-6), (0.4, float("nan"))
    assert [with_error(*pair) for pair in pairs] == ["810 ± 130", "(2.06 ± 0.11)×10⁻⁵", "0.4"]
    assert in_one_style("8e+02 at lr=1e-05, or 2.5e-05.") == "800 at lr=1e-05, or 2.5×10⁻⁵."


@pytest.mark.parametrize(
    "label", ["{}", "schedule.lr=0.00{}", "schedule=constant, schedule.lr=0.00{}, problem.hidden=[128,128]"]
)
def test_a_legend_is_whole(label):
    figure = draw(Chart("c", "t", "x", "y", [Line(label.format(i), [1, 2], [1, i + 1], colour=i) for i in range(14)]))
    figure._repr_png_()
    legend = figure.axes[0].get_legend()
    assert [" ".join(text.get_text().split()) for text in legend.get_texts()] == [label.format(i) for i in range(14)]
    box = legend.get_window_extent()
    assert box.x0 >= 0 and box.y0 >= -5 and box.x1 <= figure.bbox.x1


def test_in_a_notebook(run):
    shown = run._repr_html_()
    assert "How fast" in shown and "<script" not in shown
    figures = sgdstudy.plot(run)
    assert figures._repr_html_().count("<img") == len(figures) > 6
    other = sgdstudy.train(make_problem("ridge"), steps=50)
    lines = sgdstudy.plot({"_sqrt": run, "constant": other})["suboptimality"].axes[0].lines
    assert [line.get_ydata()[-1] for line in lines] == [each.final("suboptimality")[0] for each in (run, other)]
    with pytest.raises(sgdstudy.InputError, match="runs by name"):
        sgdstudy.plot([run])


def test_tensorboard_opens_on_the_answer_and_charts_it_beside_theory(run):
    board = events(run.folder)
    tags = board.Tags()
    assert min(tags["scalars"]) == "at_a_glance/log10_gap" and "at_a_glance/suboptimality" in tags["images"]
    assert "figures/suboptimality" in tags["images"]
    curves = {
        kind: board.Scalars(f"log10_suboptimality/{kind}") for kind in ("measured", "predicted", "tightest_bound")
    }
    assert all([each.step for each in curve] == run.snapshots[1:].tolist() for curve in curves.values())
    assert curves["measured"][-1].value == pytest.approx(np.log10(run.final("suboptimality")[0]))
    assert {"log10_batch_variance/measured", "log10_batch_variance/predicted"} <= {*tags["scalars"]}


def test_plot_draws_the_measurement_with_its_theory(run):
    figure = sgdstudy.plot(run)["suboptimality"]
    axes = figure.axes[0]
    lines = {line.get_label(): line for line in axes.lines}
    assert {"measured", "predicted (exact)", "tightest bound", "theory's slope, −0.5"} <= lines.keys()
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
    charts = {chart.name: chart for section in sweep_sections(pools(sweep)) for chart in section.charts}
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
    best, other = sweep_sections(pools(sweep))[-1].table[1:]
    assert (best[0], best[1], best[3]) == ("schedule=constant", "0.02", "")
    assert other[3] == "On the grid's edge: add larger steps."
    write_sweep_report(sweep)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and 'class="bad">diverged' in page
    assert "Lowest gap: schedule=constant, schedule.lr=0.02." in page and "<script" not in sweep._repr_html_()


@pytest.mark.parametrize(("lr", "winner"), [("auto", False), ("best", True)])
def test_only_tuned_schedules_have_a_winner(lr, winner, tmp_path):
    grid = [({"schedule": kind.__name__}, {"schedule": kind(lr)}) for kind in (schedules.Constant, schedules.Cosine)]
    write_sweep_report(make_sweep(tmp_path, grid, steps=300, batch=4))
    assert ("Lowest gap" in visible(tmp_path), "names no best schedule" in visible(tmp_path)) == (winner, not winner)


def test_a_sweep_marks_ties_and_no_others(tmp_path):
    steps = {"0.1": 0.1, "0.1001": 0.1001, "0.0001": 0.0001}
    grid = [
        ({"schedule.lr": name}, {"schedule": schedules.Constant(lr), "seed": i})
        for i, (name, lr) in enumerate(steps.items())
    ]
    write_sweep_report(make_sweep(tmp_path, grid, steps=300, batch=4))
    cells = re.findall(r'data-label="Beside the first"[^>]*>([^<]*)', (tmp_path / "report.html").read_text())
    assert cells[:2] == ["", "within noise"] and cells[2].endswith("times as high")


def test_summary_is_strict_json(run):
    assert json.loads((run.folder / "summary.json").read_text(), parse_constant=pytest.fail) == run.summary


def test_a_best_step_past_the_optimum_is_not_told_to_grow(tmp_path):
    grid = [({"schedule.lr": lr}, {"schedule": schedules.Constant(lr)}) for lr in (1e-5, 1e-4, 0.1)]
    settings = {"steps": 500, "batch": 4, "seeds": 32}
    sweep = make_sweep(tmp_path, grid, **settings)
    (row,) = sweep_sections(pools(sweep))[-1].table[1:]
    assert row[1] == "0.1" and row[3].endswith("try steps between 0.0001 and 0.1.")
    between = sgdstudy.train(make_problem("ridge"), schedules.Constant(0.02), **settings)
    assert between.final("suboptimality")[0] < sweep.table["suboptimality"].min() / 2
