"""Per-sample gradient norms against a float64 loop that takes one backward pass for each sample."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from sgdstudy import Monitor
from sgdstudy.per_sample import NotExact, SampleNorms, audit, linear_norms
from sgdstudy.per_sample.graph import SHOWS_HOOKS

B = 6


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def floats(*shape):
    return lambda b=B: torch.randn(b, *shape, dtype=torch.float64)


def tokens(length):
    return lambda b=B: torch.randint(9, (b, length))


def tied():
    net = nn.Sequential(nn.Embedding(9, 4, padding_idx=2), nn.Tanh(), nn.Linear(4, 9))
    net[2].weight = net[0].weight
    return net


def frozen():
    net = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    net[0].bias.requires_grad_(False)
    net[2].requires_grad_(False)
    net[4].weight.requires_grad_(False)
    return net


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 8, 3, padding=1), nn.GELU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(72, 3)),
    )


def running_batch_norm():
    layer = nn.BatchNorm1d(4)
    layer(torch.randn(9, 4) + 1)
    return nn.Sequential(layer.eval(), nn.Tanh())


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.3, batch_first=batch_first)
    return Net(
        lambda m, x: m.encoder(x) if batch_first else m.encoder(x.transpose(0, 1)).transpose(0, 1),
        encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
    )


def cross_attention(**options):
    width = options.get("kdim", 8)
    return Net(
        lambda m, x: m.layer(x[:, :2], *[x[..., :width]] * 2)[0],
        layer=nn.MultiheadAttention(8, 2, batch_first=True, **options),
    )


def twice(m, x):
    return m.layer(m.layer(x).tanh())


def by_time(m, x):
    rows = m.a(x.transpose(0, 1).flatten(0, 1))
    return rows.view(4, -1, 5).transpose(0, 1)


EXACT = {
    "mlp": (lambda: nn.Sequential(nn.Linear(5, B), nn.Tanh(), nn.Linear(B, 3, bias=False)), floats(5)),
    "short sequence": (lambda: nn.Linear(9, 8), floats(2, 9)),
    "long sequence": (lambda: nn.Linear(3, 2), floats(5, 4, 3)),
    "in-place relu": (lambda: nn.Sequential(nn.Linear(5, 4), nn.ReLU(inplace=True)), floats(5)),
    "in-place relu on a view": (lambda: nn.Sequential(nn.Linear(5, 4), nn.ReLU(inplace=True)), floats(3, 5)),
    "dropout": (lambda: nn.Sequential(nn.Linear(5, 9), nn.Dropout(0.5), nn.Linear(9, 3)), floats(5)),
    "called twice": (lambda: Net(twice, layer=nn.Linear(8, 8)), floats(8)),
    "conv called twice": (lambda: Net(twice, layer=nn.Conv1d(2, 2, 3)), floats(2, 9)),
    "branches that share δ": (
        lambda: Net(lambda m, x: m.a(x) + m.b(x.sin()), a=nn.Linear(5, 3), b=nn.Linear(5, 3, bias=False)),
        floats(5),
    ),
    "checkpointed": (
        lambda: Net(lambda m, x: checkpoint(twice, m, x, use_reentrant=False), layer=nn.Linear(5, 5)),
        floats(5),
    ),
    "unused call": (lambda: Net(lambda m, x: (m.a(x), m.a(2 * x))[1], a=nn.Linear(5, 3)), floats(5)),
    "tied embedding": (tied, tokens(5)),
    "one token": (lambda: nn.Embedding(9, 4), tokens(1)),
    "frozen": (frozen, floats(5)),
    "cnn": (cnn, floats(1, 12, 12)),
    "conv options": (lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2), floats(4, 7, 8)),
    "conv same": (lambda: nn.Conv1d(2, 3, 4, padding="same", padding_mode="circular"), floats(2, 7)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, stride=2), floats(2, 5, 4, 5)),
    "layer norm": (lambda: nn.LayerNorm((4, 5)), floats(3, 4, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 4), floats(4, 3, 5)),
    "running batch norm": (running_batch_norm, floats(4)),
    "prelu": (lambda: nn.Sequential(nn.Linear(5, B), nn.PReLU(B), nn.ReLU(inplace=True)), floats(5)),
    "transposed conv": (lambda: nn.ConvTranspose2d(2, 3, 3), floats(2, 4, 4)),
    "bilinear": (lambda: Net(lambda m, x: m.a(x, input2=x.sin()), a=nn.Bilinear(5, 5, 3)), floats(5)),
    "own parameter and a child": (
        lambda: Net(lambda m, x: m.a(x + m.shift), a=nn.Linear(5, 3), shift=nn.Parameter(torch.ones(4, 5))),
        floats(4, 5),
    ),
    "encoder": (lambda: encoder(True), floats(5, 8)),
    "encoder, batch second": (lambda: encoder(False), floats(5, 8)),
    "cross attention": (cross_attention, floats(5, 8)),
    "separate projections": (lambda: cross_attention(kdim=3, vdim=3), floats(5, 8)),
    "weight reused": (lambda: Net(lambda m, x: F.linear(m.a(x), m.a.weight), a=nn.Linear(5, 5)), floats(5)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 4)), floats(5)),
    "shared vector": (lambda: Net(lambda m, x: x + m.a(x.new_ones(5)), a=nn.Linear(5, 5)), floats(5)),
    "dropout in a layer": (lambda: Net(lambda m, x: F.dropout(x * m.w), w=nn.Parameter(torch.ones(5))), floats(5)),
    "vector of weights": (lambda: Net(lambda m, x: (x @ m.w)[:, None], w=nn.Parameter(torch.ones(5))), floats(5)),
    "rows by time": (lambda: Net(by_time, a=nn.Linear(5, 5)), floats(4, 5)),
    "instance norm": (lambda: nn.InstanceNorm1d(3, affine=True), floats(3, 7)),
    "rms norm": (lambda: nn.Sequential(nn.Linear(5, 4), nn.RMSNorm(4)), floats(3, 5)),
    "gru": (lambda: Net(lambda m, x: m.a(x)[0], a=nn.GRU(5, 4, batch_first=True)), floats(3, 5)),
    "wide conv on few pixels": (lambda: nn.Conv2d(8, 8, 3), floats(8, 4, 4)),
    "strided transposed conv": (lambda: nn.ConvTranspose2d(2, 4, 3, 2, 1, 1, groups=2), floats(2, 4, 3)),
    "wide and long": (lambda: nn.Linear(400, 500), floats(101, 400)),
}


def build(make, draw, b=B):
    torch.manual_seed(0)
    return make().double(), draw(b)


def losses(module, x):
    output = module(x).flatten(1)
    return (output - torch.linspace(0, 1, output.shape[1])).sin().sum(1)


def measure(meter, x):
    """The meter's norms, and the loop's from the same forward pass."""
    parameters = [p for p in meter.module.parameters() if p.requires_grad]
    with meter.recording(len(x)):
        each = losses(meter.module, x)
        torch.autograd.grad(each.sum(), parameters, retain_graph=True)
    norms = meter.squared_norms()
    loop = [torch.autograd.grad(loss, parameters, retain_graph=True) for loss in each]
    return norms, torch.stack([sum(g.square().sum() for g in grads) for grads in loop])


def run_audit(meter, x):
    audit(meter, lambda rows: losses(meter.module, rows).sum(), x)


@pytest.mark.parametrize("b", [1, B])
@pytest.mark.parametrize("case", EXACT)
def test_norms_match_the_loop_before_and_after_an_audit(case, b):
    if case == "checkpointed" and not SHOWS_HOOKS:
        pytest.skip("this PyTorch hides what a checkpointed layer saves")
    module, x = build(*EXACT[case], b)
    meter = SampleNorms(module)
    torch.testing.assert_close(*measure(meter, x), rtol=1e-11, atol=0)
    run_audit(meter, x)
    torch.testing.assert_close(*measure(meter, x), rtol=1e-11, atol=0)


@pytest.mark.parametrize(
    "make", [cnn, lambda: nn.Sequential(nn.Conv2d(1, 6, 1), nn.Conv2d(6, 4, 3, (1, 2), 2, 2, groups=2))]
)
def test_float32_convolutions_match_float64(make):
    module, x = build(make, floats(1, 12, 12))
    expected = measure(SampleNorms(module), x)[1]
    norms = measure(SampleNorms(module.float()), x.float())[0]
    torch.testing.assert_close(norms.double(), expected, rtol=1e-4, atol=0)


def with_linear(forward, **parts):
    return lambda: Net(forward, a=nn.Linear(5, 5), **parts)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4, affine=False)), "BatchNorm1d mixes"),
        (with_linear(lambda m, x: m.a(x) - m.a(x).mean(0)), "samples mix"),
        (with_linear(lambda m, x: m.b(m.a(x) + m.a(x).roll(1, 0)), b=nn.Linear(5, 2)), "between a.(weight|bias) and"),
        (with_linear(lambda m, x: m.a(x) @ m.a(x.sin()).T), "samples mix"),
        (with_linear(lambda m, x: checkpoint(m.a, x.requires_grad_(), use_reentrant=True)), "reentrant"),
    ],
)
def test_what_is_not_exact_is_named(make, reason):
    module, x = build(make, floats(5))
    with pytest.raises(NotExact, match=reason), SampleNorms(module).recording(B):
        losses(module, x).sum().backward()


def test_an_audit_finds_inputs_that_mix():
    module, x = build(with_linear(lambda m, x: m.a(x - x.mean(0))), floats(5))
    with pytest.raises(NotExact, match="other samples"):
        run_audit(SampleNorms(module), x)


def test_an_audit_settles_a_layout_that_the_graph_cannot():
    """The batch is second and as long as the sequence, and no position meets another."""

    def loss_of(x):
        return module(x.transpose(0, 1)).sin().sum()

    module, x = build(lambda: nn.Linear(5, 3), floats(B, 5))
    meter = SampleNorms(module)
    with pytest.raises(NotExact, match="two axes"), meter.recording(B):
        loss_of(x).backward()
    audit(meter, loss_of, x)
    with meter.recording(B):
        loss_of(x).backward()
    loop = [torch.autograd.grad(loss_of(row[None]), [*module.parameters()]) for row in x]
    torch.testing.assert_close(meter.squared_norms(), torch.stack([sum(g.square().sum() for g in gs) for gs in loop]))


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda each, passes: each.sum(),
        lambda each, passes: each.mean(),
        lambda each, passes: each.sum() / len(each),
        lambda each, passes: each.mean() * len(each),
        lambda each, passes: each.mean() / passes,
    ],
)
def test_a_sum_a_mean_and_accumulated_batches_give_the_same_norms(reduce, passes):
    module, x = build(*EXACT["mlp"], b=4 * passes)
    meter = SampleNorms(module)
    with meter.recording(4):
        for part in x.split(4):
            reduce(losses(module, part), passes).backward()
    torch.testing.assert_close(meter.squared_norms(), measure(SampleNorms(module), x)[1], rtol=1e-11, atol=0)


def test_two_batches_in_one_backward_pass_are_refused():
    module, x = build(*EXACT["mlp"], b=8)
    with pytest.raises(NotExact), SampleNorms(module).recording(4):
        (losses(module, x[:4]).sum() + losses(module, x[4:]).sum()).backward()


def test_measuring_leaves_no_trace():
    module, x = build(*EXACT["dropout"])
    module.append(nn.InstanceNorm1d(1, track_running_stats=True).double())
    x = x[:, None]
    state, stream = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    run_audit(SampleNorms(module), x)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(stream, torch.get_rng_state())
    assert all(p.grad is None for p in module.parameters())


def test_parameters_may_be_repointed_between_recordings():
    module, x = build(*EXACT["cnn"])
    meter = SampleNorms(module)
    measure(meter, x)
    for parameter in module.parameters():
        parameter.data = torch.randn(2, *parameter.shape, dtype=torch.float64)[1] / 5
    torch.testing.assert_close(*measure(meter, x), rtol=1e-11, atol=0)


def test_norms_match_backpack():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        backpack = pytest.importorskip("backpack")
        module, x = build(cnn, floats(1, 12, 12))
        module[4] = nn.Tanh()
        norms = measure(SampleNorms(module), x)[0]
        with backpack.backpack(backpack.extensions.BatchL2Grad()):
            losses(backpack.extend(module), x).sum().backward()
    torch.testing.assert_close(norms, sum(p.batch_l2 for p in module.parameters()), rtol=1e-11, atol=0)


@pytest.mark.parametrize("bias", [False, True])
def test_linear_norms(bias):
    module, x = build(lambda: nn.Linear(5, 3, bias=bias), floats(5))
    delta = (module(x) - torch.linspace(0, 1, 3)).cos()
    norms = linear_norms(x.square().sum(1), delta.square().sum(1), bias)
    torch.testing.assert_close(norms, measure(SampleNorms(module), x)[1])


def offloaded(layer, x):
    with torch.autograd.graph.save_on_cpu():
        return layer(x)


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize(
    ("wrapper", "shows_hooks"), [(partial(checkpoint, use_reentrant=False), False), (offloaded, True)]
)
def test_hidden_saved_tensors_change_no_training(wrapper, shows_hooks, first, monkeypatch):
    if shows_hooks > SHOWS_HOOKS:
        pytest.skip("this PyTorch shows no hooks")
    monkeypatch.setattr("sgdstudy.per_sample.graph.SHOWS_HOOKS", shows_hooks)

    def trained(watched):
        torch.manual_seed(0)
        model, calls = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), []
        model.register_forward_pre_hook(lambda *_: calls.append(1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with Monitor(model, optimizer) if watched else nullcontext() as monitor:
            for step, x in enumerate(torch.randn(5, 8, 3)):
                loss = (wrapper(model, x) if step >= first else model(x)).square().mean()
                if watched:
                    monitor.watch(loss, x)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return (nn.utils.parameters_to_vector(model.parameters()).tolist(), len(calls)), monitor

    found, monitor = trained(True)
    assert found == trained(False)[0]
    assert first or monitor.method.startswith("consecutive")
