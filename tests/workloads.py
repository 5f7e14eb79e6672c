"""Small trainings as people write them, and the variance of their gradients by brute force.

`python tests/workloads.py` prints the table in docs/callbacks.md.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import sgdstudy

VOCABULARY, LENGTH = 32, 12


@cache
def digits():
    found = load_digits()
    return torch.tensor(found.data / 16).float().view(-1, 1, 8, 8), torch.tensor(found.target)


@cache
def language():
    """A Markov chain, as the chances of each next token."""
    return (2 * torch.randn(VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0))).softmax(1)


def images(size, stream):
    rows = torch.randint(len(digits()[1]), (size,), generator=stream)
    return digits()[0][rows], digits()[1][rows]


def documents(size, stream, chunks=8):
    """Each run of `chunks` images shows one digit."""
    X, y = digits()
    labels = torch.randint(10, (size // chunks,), generator=stream).repeat_interleave(chunks)
    rows = torch.multinomial((y == labels[:, None]).float(), 1, generator=stream)[:, 0]
    return X[rows], y[rows]


def texts(size, stream, padded=True):
    ids = [torch.randint(VOCABULARY, (size, 1), generator=stream)]
    while len(ids) < LENGTH:
        ids.append(torch.multinomial(language()[ids[-1][:, 0]], 1, generator=stream))
    lengths = torch.randint(3 if padded else LENGTH, LENGTH + 1, (size, 1), generator=stream)
    ids, mask = torch.cat(ids, 1), torch.arange(LENGTH) < lengths
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def gpt2(**options):
    sizes = {"vocab_size": VOCABULARY, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
    quiet = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | quiet | options))
    model.loss_type = "ForCausalLM"
    return model


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, packed=False):
        super().__init__()
        self.tokens, self.layer = nn.Embedding(VOCABULARY, 16), kind(16, 32, batch_first=True)
        self.head, self.packed = nn.Linear(32, VOCABULARY), packed

    def forward(self, input_ids, attention_mask, labels):
        x = self.tokens(input_ids)
        if self.packed:
            x = pack_padded_sequence(x, attention_mask.sum(1), batch_first=True, enforce_sorted=False)
        x = self.layer(x)[0]
        x = pad_packed_sequence(x, batch_first=True, total_length=LENGTH)[0] if self.packed else x
        return {"loss": F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())}


def mlp(outputs=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, outputs))


def batch_norm_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )


def classification(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def next_token(model, batch):
    return model(**batch)["loss"]


def contrastive(model, batch):
    """Each image's upper half is to find its lower half."""
    upper = torch.arange(8)[:, None] < 4
    one, other = (F.normalize(model(batch[0] * mask), dim=1) for mask in (upper, ~upper))
    return F.cross_entropy(5 * one @ other.T, torch.arange(len(one)))


@dataclass
class Workload:
    model: Callable
    draw: Callable
    loss: Callable
    batch: int
    passes: int = 1
    optimizer: Callable = torch.optim.AdamW

    def variance(self, model, stream, draws):
        """Of the gradient of a step's batches, at the model's present weights."""
        model, gradients = copy.deepcopy(model), []
        for _ in range(draws):
            grads = torch.autograd.grad(self.loss(model, self.draw(self.batch, stream)), [*model.parameters()])
            gradients.append(torch.cat([grad.flatten() for grad in grads]))
        return torch.stack(gradients).var(0).sum().item() / self.passes

    def train(self, steps, brute_force=(), draws=12, **options):
        """The monitor, and the variance by brute force at some steps."""
        torch.manual_seed(0)
        model, stream, other = self.model(), torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
        optimizer, exact = self.optimizer(model.parameters()), {}
        with sgdstudy.Monitor(model, optimizer, **options) as monitor:
            for step in range(steps):
                if step in brute_force:
                    exact[step] = self.variance(model, other, draws)
                for _ in range(self.passes):
                    batch = self.draw(self.batch, stream)
                    loss = self.loss(model, batch)
                    monitor.watch(loss, batch)
                    (loss / self.passes).backward()
                optimizer.step()
                optimizer.zero_grad()
        return monitor, exact

    def accuracy(self, windows, stride=5, draws=12):
        """The method, and in each window of steps the mean estimate over the mean by brute force."""
        checked = {step for window in windows for step in window[:: stride if len(window) > 20 else 1]}
        monitor, exact = self.train(windows[-1].stop, checked, draws, every=1)
        estimates = monitor.run.steps["variance_estimate"] / monitor.run.steps["batch"]
        ratios = [estimates[window].mean() / np.mean([exact[k] for k in window if k in exact]) for window in windows]
        return monitor.method, ratios


SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9)
WORKLOADS = {
    "MLP": Workload(mlp, images, classification, 32, optimizer=SGD),
    "GPT-2": Workload(gpt2, partial(texts, padded=False), next_token, 8),
    "GPT-2, padded": Workload(gpt2, texts, next_token, 8),
    "GPT-2, padded, 4 micro-batches": Workload(gpt2, texts, next_token, 4, passes=4),
    "LSTM, padded": Workload(Recurrent, texts, next_token, 16),
    "GRU, packed": Workload(partial(Recurrent, nn.GRU, packed=True), texts, next_token, 16),
    "CNN with BatchNorm": Workload(batch_norm_cnn, images, classification, 32),
    "CNN with BatchNorm, 2 micro-batches": Workload(batch_norm_cnn, images, classification, 16, passes=2),
    "Contrastive MLP": Workload(partial(mlp, 16), images, contrastive, 32),
    "MLP, 8 alike samples in a row": Workload(mlp, documents, classification, 16),
}

if __name__ == "__main__":
    for name, workload in WORKLOADS.items():
        method, ratios = workload.accuracy([range(1, 11), range(50, 250), range(700, 1000)], 3, 16)
        print(f"| {name} | {method} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
