"""`Monitor` in loops as people write them, and the same numbers from Lightning, Fabric and `transformers.Trainer`."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
import workloads
from test_callbacks import Classifier, X, Y, close, loader, loop, train
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate
from workloads import LENGTH, VOCABULARY, WORKLOADS, gpt2, next_token, texts

import sgdstudy
from sgdstudy import InputError, Monitor
from sgdstudy.callbacks import GradientNorm, GradientVariance, Report, Suboptimality
from sgdstudy.huggingface import MonitorCallback
from sgdstudy.per_sample.graph import SHOWS_HOOKS
from sgdstudy.probe.consecutive import Sketcher

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
COLUMNS = ["lr", "batch", "batch_loss", "batch_grad_norm_sq", "variance_estimate"]


def loss_of(model, batch):
    return model.training_step(batch, 0)


def plain_loop(backward, model=None, steps=3, passes=1, update=None, **options):
    """The run, and each step's weights and batches."""
    model = model or Classifier()
    optimizer, batches, seen = model.configure_optimizers(), iter([*loader(8)][:8] * steps), []
    with Monitor(model, optimizer, **options) as monitor:
        for _ in range(steps):
            seen.append((copy.deepcopy(model.state_dict()), [next(batches) for _ in range(passes)]))
            for batch in seen[-1][1]:
                backward(monitor, loss_of(model, batch), batch)
            (update or type(optimizer).step)(optimizer)
            optimizer.zero_grad()
    return monitor.run, seen


def watched(monitor, loss, batch):
    monitor.watch(loss, batch)
    loss.backward()


def check_run(run, seen, rel=1e-10, first=0):
    for step, (weights, batches) in list(enumerate(seen))[first:]:
        losses, gradients = loop(Classifier(), weights, batches)
        row = run.steps.iloc[step]
        assert row["batch"] == len(losses)
        assert row["batch_loss"] == close(losses.mean(), rel)
        assert row["batch_grad_norm_sq"] == close(gradients.mean(0).square().sum(), rel)
        assert row["variance_estimate"] == close(gradients.var(0).sum(), rel)


@pytest.mark.parametrize("scaled", ["before", "after", "in place"])
def test_the_loss_may_be_scaled_anywhere_and_the_gradient_clipped(scaled):
    def backward(monitor, loss, batch):
        loss = loss / 2 if scaled == "before" else loss
        monitor.watch(loss, len(batch[1]) if scaled == "after" else batch)
        loss = loss / 2 if scaled == "after" else loss.div_(2) if scaled == "in place" else loss
        loss.backward()

    def clipped(optimizer):
        nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 0.01)
        optimizer.step()

    check_run(*plain_loop(backward, passes=2, update=clipped))


@pytest.mark.parametrize("before", [False, True])
def test_a_grad_scaler_and_its_skipped_step(before):
    scaler = torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-117)

    def backward(monitor, loss, batch):
        loss = 100 * loss if scaler.get_scale() > 1e30 else loss
        scaled = scaler.scale(loss)
        monitor.watch(scaled if before else loss, batch)
        scaled.backward()

    def update(optimizer):
        scaler.step(optimizer)
        scaler.update()

    run, seen = plain_loop(backward, Classifier(dtype=torch.float32), update=update, scaler=scaler)
    assert run.steps["variance_estimate"].notna().tolist() == [False, True, True]
    check_run(run, seen, 1e-5, first=1)


def test_a_scaler_that_was_not_given_is_an_error():
    def backward(monitor, loss, batch):
        monitor.watch(loss, batch)
        (65536 * loss).backward()

    with pytest.raises(InputError, match="scaler="):
        plain_loop(backward)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_that_the_loop_throws_away_is_no_part_of_the_step(set_to_none):
    def backward(monitor, loss, batch):
        watched(monitor, 7 * loss_of(monitor.model, batch), batch)
        monitor.model.zero_grad(set_to_none)
        monitor.watch(loss_of(monitor.model, batch), batch)  # It gets no backward pass.
        watched(monitor, loss, batch)

    check_run(*plain_loop(backward))


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_other_uses_of_the_graph():
    def backward(monitor, loss, batch):
        loss = loss[None] if monitor.step % 2 else loss
        monitor.watch(loss, batch)
        torch.autograd.grad(loss, monitor.model.net[-1].bias, retain_graph=True)
        loss.backward(create_graph=True)

    def by_hand(monitor, loss, batch):
        monitor.watch(loss, batch)
        torch.autograd.grad(loss, [*monitor.model.parameters()])

    check_run(*plain_loop(backward))
    with pytest.warns(UserWarning, match="wrote no"):
        assert plain_loop(by_hand)[0].steps["batch_grad_norm_sq"].isna().all()


def normalised_weights(model, x, y):
    return (F.cross_entropy(model(x), y, reduction="none") * ((1 + y) / (1 + y).sum())).sum()


def noisy_weights(model, x, y):
    return F.cross_entropy(x @ (model[0].weight[:3] + 3 * torch.randn(3, 5)).T, y)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("loss", "method"),
    [
        (lambda model, x, y: F.cross_entropy(model(x), F.one_hot(y, 3) * 0.7 + 0.1), "per-sample gradients"),
        (lambda model, x, y: F.cross_entropy(model(x), y, ignore_index=0), "per-sample gradients (approximate)"),
        (lambda model, x, y: model(x).square().mean().sqrt(), "per-sample gradients (approximate)"),
        (normalised_weights, "per-sample gradients (approximate)"),
        (
            lambda model, x, y: F.cross_entropy(model(torch.cat([x, -x])), y.repeat(2)),
            "consecutive gradients (approximate)",
        ),
        (lambda model, x, y: F.cross_entropy(torch.jit.script(model)(x), y), "consecutive gradients (approximate)"),
        (noisy_weights, "consecutive gradients (approximate)"),
    ],
)
def test_the_method_follows_the_loss(loss, method):
    module, variance = Classifier(lr=0.01), GradientVariance()
    module.training_step = lambda batch: loss(module.net, *batch)
    train(module, loader(64, shuffle=True, drop_last=True), [variance], steps=100)
    assert variance.method.partition(",")[0] == method
    assert variance.history["variance_estimate"][99] > 0


def test_ragged_batches_are_not_counted_by_a_guess():
    def backward(monitor, loss, batch):
        watched(monitor, loss, (torch.zeros(20), *batch))

    with pytest.warns(UserWarning, match="Give watch their number"):
        assert plain_loop(backward)[0].steps[["batch", "variance_estimate"]].isna().all(axis=None)


def test_the_last_full_data_values_are_those_of_training_mode():
    def last_variance(evaluated):
        model = Classifier(nn.Dropout(0.5))
        with Monitor(model, optimizer := model.configure_optimizers(), evaluate=loss_of, loader=loader(32)) as monitor:
            watched(monitor, loss_of(model, (X, Y)), X)
            optimizer.step()
            model.train(not evaluated)
        return monitor.run.steps["variance"][1]

    assert last_variance(evaluated=True) == last_variance(evaluated=False)


def test_a_closure_is_measured_at_its_first_evaluation():
    model, batch = Classifier(optimizer=torch.optim.LBFGS), (X[:8], Y[:8])
    optimizer, seen = model.configure_optimizers(), []

    def closure():
        optimizer.zero_grad()
        watched(monitor, loss := loss_of(model, batch), batch)
        return loss

    with Monitor(model, optimizer) as monitor:
        for _ in range(2):
            seen.append((copy.deepcopy(model.state_dict()), [batch]))
            optimizer.step(closure)
    assert len(monitor.run.steps) == 2
    check_run(monitor.run, seen)


def test_layers_may_thaw():
    model = Classifier()
    model.net[0].requires_grad_(False)

    def update(optimizer):
        optimizer.step()
        model.requires_grad_()

    check_run(*plain_loop(watched, model, update=update), first=1)


def test_full_data_values_need_evaluate_and_its_model():
    run, seen = plain_loop(watched, evaluate=loss_of, loader=loader(32), every=2)
    assert run.steps["variance"].dropna().index.tolist() == [0, 2, 3]
    assert run.steps["variance"][2] == close(loop(Classifier(), seen[2][0], [(X, Y)])[1].var(0, correction=0).sum())
    with pytest.raises(InputError, match="needs evaluate"):
        plain_loop(watched, loader=loader(32))
    model = Classifier()
    with pytest.warns(UserWarning, match="does not use the model"):
        plain_loop(watched, model, evaluate=lambda _, batch: loss_of(model, batch), loader=loader(32))


class LowRank(nn.Module):
    def __init__(self, frozen):
        super().__init__()
        self.frozen, self.down = frozen, nn.Linear(frozen.in_features, 2, bias=False)
        self.up = nn.Linear(2, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x))


SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(lora=False, checkpointed=False):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **SIZES))
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for layer in model.requires_grad_(False).model.layers if lora else ():
        layer.self_attn.q_proj = LowRank(layer.self_attn.q_proj)
    return model


def vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_channels=1, num_labels=10, **SIZES)
    return transformers.ViTForImageClassification(config)


def pixels(size, stream):
    return dict(zip(("pixel_values", "labels"), workloads.images(size, stream), strict=True))


@pytest.mark.parametrize("size", [4, LENGTH])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (partial(gpt2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), partial(texts, padded=False)),
        (llama, partial(texts, padded=False)),
        (partial(llama, lora=True), partial(texts, padded=False)),
        (partial(llama, checkpointed=True), partial(texts, padded=False)),
        (vit, pixels),
    ],
    ids=["GPT-2", "Llama", "LoRA", "checkpointed", "ViT"],
)
def test_transformers_are_exact(make, draw, size):
    torch.manual_seed(0)
    model, stream = make(), torch.Generator().manual_seed(0)
    if model.is_gradient_checkpointing and not SHOWS_HOOKS:
        pytest.skip("this PyTorch hides what a checkpointed layer saves")
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, 0.01)
    with Monitor(model, optimizer) as monitor:
        for _ in range(2):
            batch = draw(size, stream)
            alone = (next_token(model, {key: x[[i]] for key, x in batch.items()}) for i in range(size))
            gradients = [nn.utils.parameters_to_vector(torch.autograd.grad(loss, trained)) for loss in alone]
            watched(monitor, next_token(model, batch), batch)
            optimizer.step()
            optimizer.zero_grad()
    hidden_axes = size == LENGTH and model.is_gradient_checkpointing
    assert monitor.method.partition(",")[0] == "per-sample gradients" + " (approximate)" * hidden_axes
    assert monitor.run.steps["variance_estimate"][1] == close(torch.stack(gradients).var(0).sum(), 1e-4)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("GPT-2, padded", "per-sample gradients (approximate)"),
        ("LSTM, padded", "random signs in a second backward pass (approximate)"),
        ("GRU, packed", "consecutive gradients (approximate)"),
        ("CNN with BatchNorm", "consecutive gradients (approximate)"),
        ("CNN with BatchNorm, 2 micro-batches", "the scatter of the micro-batches' or processes' gradients"),
        ("Contrastive MLP", "consecutive gradients (approximate)"),
        ("MLP, 8 alike samples in a row", "consecutive gradients (approximate)"),
    ],
)
def test_estimates_agree_with_brute_force(name, method):
    found, (ratio,) = WORKLOADS[name].accuracy([range(30, 130)])
    assert found.partition(",")[0] == method
    assert ratio == pytest.approx(1, abs=0.25 if "approximate" in method else 0.1)


def test_a_second_backward_pass_is_taken_at_one_step_in_ten():
    steps = WORKLOADS["LSTM, padded"].train(25)[0].run.steps
    assert steps["variance_estimate"].dropna().index.tolist() == [0, 10, 20]


@pytest.mark.parametrize(("batch", "lr"), [(32, 0.1), (32, 1.5), (1024, 0.1), (1024, 1.5)])
def test_random_draws_pass_the_check_even_at_an_unstable_step(batch, lr):
    optimizer = partial(torch.optim.SGD, lr=lr)
    workload = workloads.Workload(workloads.mlp, workloads.images, workloads.classification, batch, 1, optimizer)
    assert workload.train(100)[0].run.config["measure"]["variance"] == "per-sample gradients"


def test_a_sketch_keeps_the_distance_between_large_gradients():
    stream, sketch = torch.Generator().manual_seed(0), Sketcher()
    low_rank = [torch.randn(2048, 1, generator=stream) * torch.randn(512, generator=stream) for _ in range(2)]
    one, other = ([weight, torch.randn(512, generator=stream)] for weight in low_rank)
    distance_sq = sum((x - y).square().sum() for x, y in zip(one, other, strict=True))
    assert (sketch(one) - sketch(other)).square().sum() == close(distance_sq, 0.02)


def test_compiled_code_is_left_as_it_is():
    def weights(measure):
        model, graphs = Classifier(), []
        model.net.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        plain_loop(watched if measure else lambda _, loss, __: loss.backward(), model)
        torch.compiler.reset()
        return model.state_dict(), len(graphs)

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


class Stream(IterableDataset):
    def __iter__(self):
        stream = torch.Generator().manual_seed(0)
        while True:
            yield {key: x[0] for key, x in texts(1, stream).items()}


def tiny_language_model():
    torch.manual_seed(0)
    model = gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model.accepts_loss_kwargs = False  # So that the Trainer too takes the mean of its micro-batches' means.
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def hugging_face(folder, callbacks, steps, resume=None, **options):
    model, optimizer = tiny_language_model()
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=steps, per_device_train_batch_size=4, gradient_accumulation_steps=3, max_grad_norm=0.5,
        lr_scheduler_type="constant", report_to=[], use_cpu=True, disable_tqdm=True, **options,
    )  # fmt: skip
    heldout = [row for row, _ in zip(Stream(), range(8), strict=False)]
    trainer = transformers.Trainer(
        model, arguments, default_collate, Stream(), heldout, callbacks=callbacks, optimizers=(optimizer, None)
    )
    trainer.train(resume)
    return trainer


def test_lightning_a_plain_loop_and_the_trainer_give_the_same_numbers(tmp_path):
    class Language(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = tiny_language_model()

        def training_step(self, batch):
            return next_token(self.model, batch)

        def configure_optimizers(self):
            return self.optimizer

    meters = [GradientNorm(), GradientVariance(), Suboptimality(), Report(tmp_path / "lightning")]
    train(Language(), DataLoader(Stream(), 4), meters, 12, accumulate_grad_batches=3, gradient_clip_val=0.5)
    trained = hugging_face(tmp_path / "saved", [MonitorCallback(out=tmp_path / "trainer")], 12).model
    model, optimizer = tiny_language_model()
    with Monitor(model, optimizer, out=tmp_path / "plain") as monitor:
        for index, batch in zip(range(1, 37), DataLoader(Stream(), 4), strict=False):
            watched(monitor, next_token(model, batch) / 3, batch)
            if index % 3 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    expected = monitor.run.steps[COLUMNS]
    assert expected.notna().all(axis=None)
    assert expected["batch"].tolist() == [12] * 12
    for name in ("lightning", "trainer", "plain"):
        pd.testing.assert_frame_equal(sgdstudy.load(tmp_path / name).steps[COLUMNS], expected, rtol=1e-5)
        assert "the scatter of the micro-batches" in (tmp_path / name / "report.html").read_text()
    unmeasured = hugging_face(tmp_path / "saved", [], 12).model
    torch.testing.assert_close(trained.state_dict(), unmeasured.state_dict(), rtol=0, atol=0)


def test_the_trainer_resumes_and_shows_its_evaluations(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 4}
    whole, resumed = MonitorCallback(), MonitorCallback(tmp_path / "run")
    trainer = hugging_face(tmp_path / "whole", [whole], 6, **options)
    logged = {row["step"]: row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row}
    assert whole.run.steps["heldout_loss"].dropna().to_dict() == logged
    assert "compute_loss" not in vars(trainer)
    hugging_face(tmp_path / "saved", [resumed], 4, **options)
    hugging_face(tmp_path / "saved", [resumed], 6, resume=True, **options)
    columns = [*COLUMNS, "heldout_loss"]
    pd.testing.assert_frame_equal(sgdstudy.load(tmp_path / "run").steps[columns], whole.run.steps[columns], rtol=1e-5)


def fabric_loop(fabric, folder, middle):
    """Two micro-batches of 4 on each process."""
    module = Classifier(*middle)
    model, optimizer = fabric.setup(module.net, module.configure_optimizers())
    reduced, all_reduce = [], torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda x, **options: reduced.append(x.numel()) or all_reduce(x, **options)
    with Monitor(model, optimizer, out=folder) as monitor:
        for part in range(2):
            batch = [x[8 * fabric.global_rank + 4 * part :][:4] for x in (X, Y)]
            with fabric.no_backward_sync(model, enabled=not part):
                loss = F.cross_entropy(model(batch[0]).double(), batch[1])
                monitor.watch(loss, batch)
                fabric.backward(loss / 2)
        optimizer.step()
    assert max(reduced) < 16


@pytest.mark.parametrize("middle", [(), (nn.BatchNorm1d(8),)])
def test_fabric_with_ddp_reduces_only_scalars(middle, tmp_path):
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp_spawn", devices=2, precision="64-true")
    fabric.launch(fabric_loop, tmp_path, copy.deepcopy(middle))
    module, row = Classifier(*middle), sgdstudy.load(tmp_path).steps.iloc[0]
    size = 4 if middle else 1
    losses = [loss_of(module, (X[i : i + size], Y[i : i + size])) for i in range(0, 16, size)]
    gradients = torch.stack(
        [nn.utils.parameters_to_vector(torch.autograd.grad(f, [*module.parameters()])) for f in losses]
    )
    assert row["batch"] == 16
    assert row["batch_grad_norm_sq"] == close(gradients.mean(0).square().sum(), 1e-6)  # Fabric returns float32.
    assert row["variance_estimate"] == close(size * gradients.var(0).sum(), 1e-6)


PEAK = r"""
import re, sys, torch, sgdstudy, workloads
def peak():
    return int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
model = workloads.gpt2(vocab_size=50257, n_positions=128, n_embd=128)
optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(50257, (8, 128))
monitor = sgdstudy.Monitor(model, optimizer)
before = peak()
for step in range(2):
    loss = model(ids, labels=ids).loss
    if sys.argv[1] == "True":
        monitor.inspector.expire()
        monitor.watch(loss, ids)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(peak() - before)
"""


def output_of(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_gpt_2s_peak_memory_rises_by_at_most_15_percent():
    assert int(output_of(PEAK, True)) < 1.15 * int(output_of(PEAK, False))


ALONE = """
import sys, torch, sgdstudy
model = torch.nn.Linear(3, 1)
optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(4, 3)
with sgdstudy.Monitor(model, optimizer, out=sys.argv[1]) as monitor:
    loss = model(x).square().mean()
    monitor.watch(loss, x)
    loss.backward()
    optimizer.step()
print(sorted({"lightning", "numba", "sklearn", "duckdb"} & sys.modules.keys()))
"""


def test_a_monitor_and_its_report_load_neither_lightning_nor_numba(tmp_path):
    assert output_of(ALONE, tmp_path) == "[]\n"
    assert np.isfinite(sgdstudy.load(tmp_path).steps["variance_estimate"][0])
