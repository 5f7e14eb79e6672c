from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from sgdstudy.sampling import Sampler, uniform


def draw(sampler, steps, batch, replicas=range(1)):
    at = torch.arange(steps)
    return sampler.rows(sampler.keys(replicas), at, at * batch, batch).numpy()


@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**50), st.integers(1, 2**31 - 1))
def test_uniform_is_splitmix64(key, counter, n):
    z = (key + counter * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    assert uniform(torch.tensor(key), torch.tensor(counter), n) == z * n >> 64


@given(st.integers(1, 700), st.integers(0, 100))
def test_a_distinct_batch_of_n_is_a_permutation(n, seed):
    for rows in draw(Sampler(n, "distinct", seed), 3, n)[:, 0]:
        assert sorted(rows) == list(range(n))


def test_shuffle_visits_each_row_once_an_epoch():
    epochs = draw(Sampler(50, "shuffle"), 50, 7).reshape(7, 50)
    assert (np.sort(epochs) == np.arange(50)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 7


@pytest.mark.parametrize(("n", "batch"), [(3, 2), (4, 2), (7, 3), (30, 9)])
def test_distinct_pairs_are_uniform(n, batch):
    rows = np.sort(draw(Sampler(n, "distinct"), 30_000, batch)[:, 0, [0, -1]])
    counts = Counter(map(tuple, rows.tolist()))
    assert chisquare([counts[pair] for pair in combinations(range(n), 2)]).pvalue > 1e-3


@pytest.mark.parametrize("scheme", ["iid", "distinct"])
@pytest.mark.parametrize("batch", [2, 64, 900])
def test_sorted_data_gets_the_predicted_variance(scheme, batch):
    sampler, values = Sampler(1000, scheme), np.arange(1000.0)
    errors = (values[draw(sampler, 2000, batch)[:, 0]].mean(1) - values.mean()) ** 2
    assert abs(errors.mean() - sampler.factor(batch) * values.var()) < 5 * errors.std() / 2000**0.5


def test_replicas_keep_their_streams_and_seeds_share_none():
    assert (draw(Sampler(99), 5, 4, range(8))[:, 5:] == draw(Sampler(99), 5, 4, range(5, 8))).all()
    keys = torch.cat([Sampler(99, seed=seed).keys(range(500)) for seed in range(20)])
    assert len(keys.unique()) == len(keys)
