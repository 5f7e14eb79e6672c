"""Objectives, with their constants, optimum and exact statistics."""

from sgdstudy.problems.architectures import CNN, MLP
from sgdstudy.problems.base import Constants, Moments, Problem, take
from sgdstudy.problems.linear import Linear, Logistic, Ridge
from sgdstudy.problems.network import Network
from sgdstudy.problems.own_loss import LinearModel

__all__ = [
    "CNN",
    "MLP",
    "Constants",
    "Linear",
    "LinearModel",
    "Logistic",
    "Moments",
    "Network",
    "Problem",
    "Ridge",
    "take",
]
