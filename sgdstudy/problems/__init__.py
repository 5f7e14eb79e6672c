"""Objectives, with their constants, optimum and exact statistics."""

from sgdstudy.problems.architectures import CNN, MLP
from sgdstudy.problems.base import Constants, Problem
from sgdstudy.problems.linear import Linear, Logistic, Ridge
from sgdstudy.problems.network import Network

__all__ = ["CNN", "MLP", "Constants", "Linear", "Logistic", "Network", "Problem", "Ridge"]
