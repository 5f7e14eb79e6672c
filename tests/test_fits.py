"""A user's own fits as runs: their folders, their pages and their comparison."""

import json
import shutil
import sys
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from references import make_problem
from test_callbacks import Classifier, close, fit, loader, loop
from test_monitor import plain_loop, watched

import sgdstudy
from sgdstudy import InputError
from sgdstudy.callbacks import GradientNorm, GradientVariance, Report, Suboptimality
from sgdstudy.cli import report
from sgdstudy.report.own_fit import own_charts, own_page

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def rebuilt_page(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sgdstudy-report", str(folder)])
    report.main()
    return (folder / "report.html").read_text()


def test_report_makes_a_fit_a_run(tmp_path, monkeypatch):
    folder = tmp_path / "fit"
    history, witness = fit(Classifier(), loader(8), exact=loader(32), steps=5, extra=[Report(folder)])
    run = sgdstudy.load(folder)
    assert run.status == "finished"
    assert run.steps["variance"].dropna().to_dict() == history["variance"]
    by_weight = sum(loop(Classifier(), witness.weights[k], witness.batches[k])[1].var(0) for k in range(5))
    first = by_weight[:48].sum() / by_weight.sum()
    assert run.summary["variance_shares"] == {"net.0": close(first), "net.2": close(1 - first)}
    assert set(sgdstudy.plot(run)) == {"loss", "grad_norm_sq", "variance", "noise_scale", "lr", "variance_shares"}

    (folder / "report.html").unlink()
    page = rebuilt_page(folder, monkeypatch)
    for text in ("per-sample gradients", "exact, over the loader", f"{first:.1%}"):
        assert text in page
    with pytest.raises(InputError, match="holds another run"):
        fit(Classifier(), loader(4), extra=[Report(folder)])


class Validated(Classifier):
    """With a warm-up to the step size 0.1 at step 4."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 5, 5 / (step + 1)))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def reported(steps, *callbacks, checkpoint=None, **options):
    meters = [GradientNorm(), GradientVariance(), Suboptimality(), *callbacks]
    trainer = lightning.Trainer(max_steps=steps, callbacks=meters, enable_progress_bar=False, **options)
    trainer.fit(Validated(), loader(10), loader(70), ckpt_path=checkpoint)
    return trainer


def test_report_follows_the_log_dir_and_shows_the_peak_step_and_the_validation_loss(tmp_path):
    trainer = reported(14, Report(), logger=CSVLogger(tmp_path))
    run, logged = sgdstudy.load(trainer.log_dir), pd.read_csv(Path(trainer.log_dir, "metrics.csv"))
    assert run.steps["heldout_loss"].dropna().index.tolist() == [7, 14]
    assert run.steps["heldout_loss"].dropna().tolist() == pytest.approx(logged["val_loss"].dropna())
    assert run.config["schedule"]["lr"] == 0.1
    page = own_page(run)
    assert "peak step size 0.1," in page.title
    assert [line.label for line in page.sections[0].charts[0].lines] == ["of the batch", "validation"]


def test_a_finished_fit_goes_on_only_from_its_end(tmp_path):
    def resumed(steps, checkpoint=None):
        saver = ModelCheckpoint(tmp_path / "saved", "{step}", save_top_k=-1)
        reported(steps, Report(tmp_path / "fit"), saver, checkpoint=checkpoint, logger=False)
        return sgdstudy.load(tmp_path / "fit").steps

    whole = resumed(14)
    with pytest.raises(InputError, match=r"ended at step 14.*from step 7 would cut"):
        resumed(10, tmp_path / "saved/step=7.ckpt")
    pd.testing.assert_frame_equal(sgdstudy.load(tmp_path / "fit").steps, whole)
    longer = resumed(21, tmp_path / "saved/step=14.ckpt")
    pd.testing.assert_frame_equal(longer[:14], whole[:14], check_like=True)
    assert longer["heldout_loss"].dropna().index.tolist() == [7, 14, 21]


def test_a_fit_holds_its_folder_and_is_saved_on_an_exception(tmp_path):
    def intruding(monitor, loss, batch):
        with pytest.raises(InputError, match="is writing"):
            plain_loop(watched, out=tmp_path)
        with pytest.raises(InputError, match="is writing"):
            sgdstudy.train(make_problem("ridge"), steps=5, out=tmp_path)
        if monitor.step == 2:
            raise KeyboardInterrupt
        watched(monitor, loss, batch)

    with pytest.raises(KeyboardInterrupt):
        plain_loop(intruding, out=tmp_path)
    stopped = sgdstudy.load(tmp_path)
    assert (stopped.status, len(stopped.steps)) == ("interrupted", 2)
    resumed = plain_loop(watched, out=tmp_path, start=2)[0]
    assert (resumed.status, len(resumed.steps)) == ("finished", 5)
    assert resumed.steps["batch_loss"][:2].equals(stopped.steps["batch_loss"])


def test_a_fit_diverges_where_its_loss_is_first_lost():
    def poisoned(monitor, loss, batch):
        watched(monitor, loss * torch.nan if monitor.step == 31 else loss, batch)

    page = own_page(plain_loop(poisoned, steps=100)[0])
    assert page.title.endswith("diverged at step 31")
    assert page.lead.sentence == "The loss has not been finite since step 31."


def test_a_chart_joins_no_points_across_missing_steps():
    run = plain_loop(watched, steps=300)[0]
    run.steps.loc[100:234, "variance_estimate"] = np.nan
    lines = next(chart for chart in own_charts(run) if chart.name == "variance").lines
    assert [(line.x[0], line.x[-1]) for line in lines] == [(0, 99), (235, 299)]


def test_fits_are_compared_and_never_averaged(tmp_path, monkeypatch):
    for name, lr in {"slow": 0.002, "fast": 0.3, "also slow": 0.002}.items():
        plain_loop(watched, Classifier(lr=lr), steps=400, out=tmp_path / name)
    sweep = sgdstudy.load(tmp_path)
    late = sweep.runs["fast"].steps["batch_loss"][-40:].mean()
    page = rebuilt_page(tmp_path, monkeypatch)
    assert f"Lowest loss: fast.</b> Its mean batch loss over the last tenth is {late:.3f}" in page
    for figures in (sgdstudy.plot(sweep), sgdstudy.plot(sweep.runs)):
        assert set(figures) == {"loss", "grad_norm_sq", "variance", "lr"}
        assert [line.get_label() for line in figures["loss"].axes[0].lines] == ["also slow", "fast", "slow"]


def test_runs_at_other_steps_are_not_taken_for_seeds(tmp_path):
    for seed, (lr, batch) in enumerate([(0.02, 4), (0.3, 4), (0.3, 8)]):
        schedule, out = sgdstudy.schedules.Constant(lr), tmp_path / str(seed)
        sgdstudy.train(make_problem("ridge"), schedule, batch=batch, seed=seed, steps=5, out=out, report=False)
    assert set(sgdstudy.load(tmp_path).swept) == {"batch", "seed", "schedule.lr"}


def test_a_fit_of_the_last_release_opens_whole_and_goes_on(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).parent / "folders" / "fit", tmp_path / "fit")
    run = sgdstudy.load(folder)
    assert run.summary == json.loads((folder / "summary.json").read_text())
    assert "per-sample gradients" in rebuilt_page(folder, monkeypatch)
    reported(14, Report(folder), checkpoint=folder / "step=7.ckpt", logger=False, enable_checkpointing=False)
    steps = sgdstudy.load(folder).steps
    assert steps["variance_estimate"][:7].equals(run.steps["variance_estimate"])
    assert steps["variance_estimate"].count() == 14
