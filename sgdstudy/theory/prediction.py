"""The curve that SGD will follow on a linear model, with θ taken to be Gaussian.

The state is θ, the velocity v, and the sum S of the sample noise drawn so far in the epoch. A batch's summed noise
is −ρS + ζ, where ζ is new and has the covariance cΣ:

    v′ = βv + g + H(θ − m) + (ζ − ρS)/b        θ′ = θ − ηv′        S′ = (1 − ρ)S + ζ

g, H and Σ come from a pass over the data, and are held for a stretch of steps. In the eigenbasis of H each
coordinate then moves alone, and the covariance at the stretch's end is one matrix product.
"""

import math

import numpy as np

from sgdstudy.compiled import compiled
from sgdstudy.plan import Plan
from sgdstudy.problems import Linear
from sgdstudy.theory.gaussian import Averages, Gaussian

MAX_PARAMETERS = 1000
GROWTH = 0.05  # A stretch is at most this share of the steps before it,
DRIFT = 0.015  # and is shortened, down to a fifth of that, while Σ or H changes by more than this in one.
MOST_UNSTABLE = 200  # Steps that need a pass of their own, after which the curve ends.
STRETCH_NUMBERS = 2**22
THETA = 0  # Its place among the states.


def cost(problem: Linear, plan: Plan, momentum: float) -> float:
    """Rough nanoseconds."""
    K, p, states = problem.outputs, problem.size, 1 + bool(momentum) + (plan.sampler.scheme == "shuffle")
    row = 1.5 * (problem.X.nnz / problem.n) ** 2 if problem.sparse else problem.d * (2 + problem.d / 8)
    data = problem.n * ((100 + row) * K * (K + 1) / 2 + (K > 1) * 20 * K**3)
    one_pass = 3e5 + data + p**2 * (80 + p * (0.3 + 0.15 * states**2))
    passes = min(plan.steps, 30 * (1 + math.log(max(1, plan.steps / 30)))) + plan.steps * p / STRETCH_NUMBERS
    return passes * one_pass + plan.steps * (100 + 10 * p + (states * p) ** 2 / 40)


def batch_noise(plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """ρ and c at each step. A shuffled batch may take the last rows of one epoch and the first of the next."""
    n, b = plan.sampler.n, plan.batch.astype(float)
    if plan.sampler.scheme != "shuffle":
        return 0 * b, b**2 * plan.factor
    left = n - plan.position[:-1] % n
    c = np.where(b <= left, n * b * (left - b) / left, (b - left) * (n - b + left)) / max(n - 1, 1)
    return np.minimum(b / left, 1.0), c


@compiled
def forward(
    steps: np.ndarray, beta: float, shuffled: float, h: np.ndarray, g: np.ndarray, noise: np.ndarray,
    offset: np.ndarray, velocity: np.ndarray, own: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
    """The mean's move, and before each step the rise of E F, E‖∇F‖² and E‖θ − θ*‖².

    `steps` has the rows (η, b, ρ, c). `own` is each coordinate's covariance of (θ, v, S), and `offset` is m − θ*.
    """
    out, move = np.zeros((3, len(steps))), np.zeros(len(h))
    tt, tv, ts = own[0, 0].copy(), own[0, 1].copy(), own[0, 2].copy()
    vv, vs, ss = own[1, 1].copy(), own[1, 2].copy(), own[2, 2].copy()
    for t in range(len(steps)):
        eta, b, rho, c = steps[t]
        pull, rise, slope_sq, distance_sq = rho / b, 0.0, 0.0, 0.0
        for i in range(len(h)):
            slope, new = g[i] + h[i] * move[i], c * noise[i]
            rise += (move[i] * (g[i] + slope) + h[i] * (tt[i] - own[0, 0, i])) / 2
            slope_sq += slope**2 + h[i] ** 2 * tt[i]
            distance_sq += (offset[i] + move[i]) ** 2 + tt[i]
            velocity[i] = beta * velocity[i] + slope
            move[i] -= eta * velocity[i]
            # The covariances of v′ with θ, v and S, then with itself and S′.
            with_t = h[i] * tt[i] + beta * tv[i] - pull * ts[i]
            with_v = h[i] * tv[i] + beta * vv[i] - pull * vs[i]
            with_s = h[i] * ts[i] + beta * vs[i] - pull * ss[i]
            vv[i] = h[i] * with_t + beta * with_v - pull * with_s + new / b**2
            vs[i] = (1 - rho) * with_s + shuffled * new / b
            tt[i] += eta * (eta * vv[i] - 2 * with_t)
            tv[i], ts[i] = with_t - eta * vv[i], (1 - rho) * ts[i] - eta * vs[i]
            ss[i] = (1 - rho) ** 2 * ss[i] + shuffled * new
        out[0, t], out[1, t], out[2, t] = rise, slope_sq, distance_sq
    return move, out


@compiled
def backward(
    steps: np.ndarray, beta: float, shuffled: float, h: np.ndarray, states: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How `states` at the end depend on (θ, v, S) at the start, and on each step's ζ, scaled by √c."""
    reach, kicks = np.zeros((len(states), 3, len(h))), np.empty((len(steps), len(states), len(h)))
    for k in range(len(states)):
        reach[k, states[k]] = 1.0
        on_t, on_v, on_s = reach[k, 0], reach[k, 1], reach[k, 2]
        for t in range(len(steps) - 1, -1, -1):
            eta, b, rho, c = steps[t]
            for i in range(len(h)):
                through = on_v[i] - eta * on_t[i]
                kicks[t, k, i] = np.sqrt(c) * (through / b + shuffled * on_s[i])
                on_t[i], on_v[i] = on_t[i] + through * h[i], through * beta
                on_s[i] = (1 - rho) * on_s[i] - through * rho / b
                if abs(on_t[i]) + abs(on_v[i]) + abs(on_s[i]) < 1e-100:  # Subnormal numbers would slow each step.
                    on_t[i] = on_v[i] = on_s[i] = 0.0
    return reach, kicks


class State:
    """The mean of θ and v, and the joint covariance [state, state, p, p] of those of θ, v and S that matter."""

    def __init__(self, problem: Linear, momentum: float, shuffled: bool) -> None:
        self.beta, self.shuffled, p = float(momentum), float(shuffled), problem.size
        self.states = np.flatnonzero([True, momentum, shuffled])
        self.optimum = problem.solution.point.theta.ravel()
        self.m, self.velocity = problem.start.ravel().copy(), np.zeros(p)
        self.joint = np.zeros((len(self.states), len(self.states), p, p))

    def advance(self, at: Averages, h: np.ndarray, basis: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Take `steps`, and return E F, E‖∇F‖² and E‖θ − θ*‖² before each. `h` and `basis` diagonalise H."""
        joint, noise = basis.T @ self.joint @ basis, basis.T @ at.noise @ basis
        g, offset, velocity = np.stack([at.gradient, self.m - self.optimum, self.velocity]) @ basis
        own, (count, _, p, _) = np.zeros((3, 3, len(h))), joint.shape
        own[np.ix_(self.states, self.states)] = joint.diagonal(0, 2, 3)
        move, curves = forward(steps, self.beta, self.shuffled, h, g, noise.diagonal().copy(), offset, velocity, own)
        reach, kicks = backward(steps, self.beta, self.shuffled, h, self.states)
        reach, kicks = reach[:, self.states], kicks.reshape(len(steps), -1)
        joint = np.einsum("kbij,lbj->klij", np.einsum("kai,abij->kbij", reach, joint), reach)
        joint += noise * (kicks.T @ kicks).reshape(count, p, count, p).transpose(0, 2, 1, 3)
        self.m, self.velocity, self.joint = self.m + basis @ move, basis @ velocity, basis @ joint @ basis.T
        curves[0] += at.loss
        return curves

    def gap_variance(self, at: Averages) -> float:
        """Of one seed's F: gᵀCg + tr((HC)²)/2."""
        C = self.joint[THETA, THETA]
        product = at.hessian @ C
        return float(at.gradient @ C @ at.gradient + np.sum(product * product.T) / 2)


def drift(before: Averages, now: Averages) -> float:
    """The larger relative change, of Σ or of H."""
    pairs = (before.noise, now.noise), (before.hessian, now.hessian)
    return max(float(np.linalg.norm(new - old) / (np.linalg.norm(old) or 1)) for old, new in pairs)


def curves(problem: Linear, plan: Plan, momentum: float = 0.0, growth: float = GROWTH) -> dict[str, np.ndarray]:
    """Expected values at steps 0 … T, and NaN once they are not known. With `growth` 0 every step has a pass."""
    gaussian, state = Gaussian(problem), State(problem, momentum, plan.sampler.scheme == "shuffle")
    steps = np.vstack([np.column_stack([plan.lr, plan.batch, *batch_noise(plan)]), [0.0, 1.0, 0.0, 0.0]])
    rows, passes, before = np.full((3, len(steps)), np.nan), {}, None
    step, length, unstable = 0, 1, 0
    while step < len(steps) and abs(state.joint).max() + state.m @ state.m < 1e100:
        at = gaussian.averages(state.m, state.joint[THETA, THETA])
        if not np.isfinite(at.loss + at.noise.sum()):
            break
        passes[step] = np.trace(at.noise), at.loss_of_mean, state.gap_variance(at)
        steady = length * DRIFT / (drift(before, at) + 1e-9) if before else 0
        wanted = np.clip(steady, growth * step / 5, growth * step)
        length = max(1, int(min(wanted, plan.steps - step, STRETCH_NUMBERS // problem.size)))
        h, basis = np.linalg.eigh(at.hessian)
        if length > 1 and not problem.is_quadratic and steps[step : step + length, 0].max() * h[-1] > 2 + 2 * momentum:
            # With H held the stretch would blow up, where the real loss flattens out.
            length, unstable = 1, unstable + 1
            if unstable > MOST_UNSTABLE:
                break
        rows[:, step : step + length] = state.advance(at, h, basis, steps[step : step + length])
        step, before = step + length, at

    every, f_star = np.arange(len(steps)), problem.constants.f_star
    gap, start = (rows[0] - f_star).clip(min=0), np.full(len(steps), np.nan)
    visited, (variance, loss_of_mean, gap_variance) = list(passes), np.array(list(passes.values())).T
    start[visited] = (loss_of_mean - f_star).clip(min=0)
    scatter = np.interp(every, visited, gap_variance / np.fmax(gap[visited] ** 2, 1e-300))
    return {
        "suboptimality": gap,
        "grad_norm_sq": rows[1],
        "distance_sq": rows[2] if problem.optimum is not None else np.full(len(steps), np.nan),
        "variance": np.interp(every, visited, variance.clip(min=0), right=np.nan),
        "start_suboptimality": start,
        "gap_variance": scatter * gap**2,
    }
