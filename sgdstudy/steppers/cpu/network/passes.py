"""Forward and backward through a network, for one tile of samples. `layout.py` says where everything lies."""

from typing import Any

from numpy import bool_, ndarray
from numpy import uint64 as u

from sgdstudy.compiled import called, inlined, inlined_in_order
from sgdstudy.problems.losses import MULTINOMIAL
from sgdstudy.steppers.cpu.functions import activate, log
from sgdstudy.steppers.cpu.links import link
from sgdstudy.steppers.cpu.network.layout import Table
from sgdstudy.steppers.cpu.product import product
from sgdstudy.steppers.cpu.simd import gather, lane_numbers, lane_sum, lanes, load, rolled, store, where, zeros
from sgdstudy.steppers.cpu.vector import LANES

INPUTS, SOURCES, OUTPUTS, TAPS, WEIGHTS, FLIPS, BACK_SOURCES, BACK_OUTPUTS, BACK_TAPS, BACK_WEIGHTS = map(int, Table)


@inlined
def copy_in(X: ndarray, rows: ndarray, layer: Any, inputs: ndarray, memory: ndarray) -> None:
    """X is [rows, lines, numbers in a line]."""
    _, lines, length = X.shape
    whole, pixels = length & -lanes(X), layer.input_pixels // lines
    for i in range(len(rows)):
        for line in range(lines):
            source, target = (rows[i] * lines + line) * length, inputs[u((i * lines + line) * pixels)]
            for c in range(0, length, lanes(X)):
                rolled()
                value = load(X, source + c)
                if c == whole:
                    value = where(lane_numbers(value) < length - c, value, load(memory, target + c))
                store(memory, target + c, value)


@inlined
def activate_and_pool(kind: int, layer: Any, outputs: ndarray, targets: ndarray, memory: ndarray) -> None:
    for c in range(0, layer.channels, lanes(memory)):
        share = where(lane_numbers(zeros(memory)) < layer.channels - c, zeros(memory) + 1 / layer.window, 0)
        for q in range(len(targets)):
            total = zeros(memory)
            for w in range(layer.window):
                rolled()
                at = outputs[u(q * layer.window + w)] + c
                value, slope = activate(kind, load(memory, at))
                store(memory, at, slope * share)
                total += value
            store(memory, targets[q] + c, total * share)


@inlined
def cross_entropy(layer: Any, outputs: ndarray, y: ndarray, rows: ndarray, memory: ndarray, z: ndarray) -> float:
    """Turn the logits into ∂ℓ/∂z, and return Σ ℓ_i. `outputs` and `rows` can be read a vector past their ends."""
    value, factors = zeros(z), zeros(z) + 1
    for i in range(0, len(rows), LANES):
        for k in range(layer.channels):
            store(z, k * LANES, gather(memory, outputs, i, 1, k))
        linear, factor, _ = link(MULTINOMIAL, z, 0, LANES, layer.channels, gather(y, rows, i, 1, 0))
        real = lane_numbers(value) < len(rows) - i
        value, factors = value + where(real, linear, 0), factors * where(real, factor, 1)
        copy_out(z, layer.channels, outputs[i : min(i + LANES, len(rows))], memory)
    return lane_sum(value + log(factors))


@inlined_in_order
def copy_out(z: ndarray, classes: int, outputs: ndarray, memory: ndarray) -> None:
    for k in range(classes):
        for i in range(len(outputs)):
            memory[u(outputs[i] + k)] = z[u(k * LANES + i)]


@inlined
def correct(layer: Any, outputs: ndarray, y: ndarray, rows: ndarray, memory: ndarray) -> int:
    count = 0
    for i in range(len(rows)):
        best = 0
        for k in range(1, layer.channels):
            best = k if memory[outputs[i] + k] > memory[outputs[i] + best] else best
        count += best == y[rows[i]]
    return count


@inlined_in_order
def flip(layer: Any, table: ndarray, theta: ndarray, memory: ndarray) -> None:
    """Transpose a layer's weights into the workspace."""
    for first in range(0, layer.taps - 1, 16):
        for o in range(layer.channels):
            for k in range(u(first), u(min(first + 16, layer.taps - 1))):
                memory[u(table[FLIPS, k] + o * layer.back_width)] = theta[u(table[WEIGHTS, k] + o)]


@inlined
def dense_norms(layer: Any, sources: ndarray, outputs: ndarray, memory: ndarray) -> float:
    """Σ ‖∇ℓ_i‖² = Σ (‖a_i‖² + 1)‖δ_i‖²."""
    total = zeros(memory)
    for i in range(len(sources)):
        a_sq = delta_sq = zeros(memory)
        for c in range(0, layer.back_width, lanes(memory)):
            rolled()
            a_sq += load(memory, sources[i] + c) * load(memory, sources[i] + c)
        for c in range(0, layer.pitch, lanes(memory)):
            rolled()
            delta_sq += load(memory, outputs[i] + c) * load(memory, outputs[i] + c)
        total += delta_sq * (lane_sum(a_sq) + 1)
    return lane_sum(total)


@inlined
def unpool(layer: Any, outputs: ndarray, back: int, memory: ndarray) -> None:
    """Multiply the slopes by ∂ℓ/∂(pooled output), which starts at `back`."""
    for q in range(len(outputs) // layer.window):
        for w in range(layer.window):
            rolled()
            at = outputs[u(q * layer.window + w)]
            for c in range(0, layer.channels, lanes(memory)):
                rolled()
                store(memory, at + c, load(memory, at + c) * load(memory, back + q * layer.pitch + c))


@inlined
def forward(model: Any, theta: ndarray, X: ndarray, rows: ndarray) -> None:
    (layers, tables, activation, _), (memory, _) = model[0], model[1]
    copy_in(X, rows, layers[0], tables[0, INPUTS], memory)
    for number in range(len(layers)):
        layer, table = layers[number], tables[number]
        sources, taps = table[SOURCES][: len(rows) * layer.pixels], table[TAPS][: layer.taps]
        width = (layer.channels + lanes(memory) - 1) & -lanes(memory)
        product(memory, sources, taps, theta, table[WEIGHTS], memory, table[OUTPUTS], width, bool_(False))
        if number + 1 < len(layers):
            targets = tables[number + 1, INPUTS][: len(sources) // layer.window]
            activate_and_pool(activation, layer, table[OUTPUTS], targets, memory)


@inlined
def backward(model: Any, samples: int, G: ndarray) -> float:
    """Add the gradients to G, and return Σ ‖∇ℓ_i‖². A convolution's come from each sample's own kernel gradient."""
    (layers, tables, _, _), (memory, _), second = model[0], model[1], 0.0
    for number in range(len(layers) - 1, -1, -1):
        layer, table = layers[number], tables[number]
        pixels, taps = samples * layer.pixels, table[TAPS][: layer.taps]
        sources, outputs = table[SOURCES][:pixels], table[OUTPUTS][:pixels]
        width = (layer.channels + lanes(memory) - 1) & -lanes(memory)
        if layer.window == 1:
            product(memory, taps, sources, memory, outputs, G, table[WEIGHTS], width, bool_(True))
            second += dense_norms(layer, sources, outputs, memory)
        for first in range(0, pixels if layer.window > 1 else 0, layer.pixels):
            own = sources[first : first + layer.pixels]
            second += product(memory, taps, own, memory, outputs[first:], G, table[WEIGHTS], width, bool_(True))
        if number:
            sources, taps = table[BACK_SOURCES][: samples * layer.back_pixels], table[BACK_TAPS][: layer.back_taps]
            targets = table[BACK_OUTPUTS]
            product(memory, sources, taps, memory, table[BACK_WEIGHTS], memory, targets, layer.back_width, bool_(False))
            before = layers[number - 1]
            unpool(before, tables[number - 1, OUTPUTS][: samples * before.pixels], targets[0], memory)
    return second


@called
def sums(model: Any, theta: ndarray, X: ndarray, y: ndarray, rows: ndarray, G: ndarray) -> Any:
    """Σ ℓ_i and Σ ‖∇ℓ_i‖², with Σ ∇ℓ_i added to G. If G is empty, Σ ℓ_i and the number of right guesses."""
    (layers, tables, _, tile), (memory, z) = model[0], model[1]
    for number in range(1, len(layers) if len(G) else 0):
        flip(layers[number], tables[number], theta, memory)
    last, logits, value, other = layers[-1], tables[-1, OUTPUTS], 0.0, 0.0
    for first in range(0, len(rows), tile):
        some = rows[first : first + tile]
        forward(model, theta, X, some)
        other += 0 if len(G) else correct(last, logits, y, some, memory)
        value += cross_entropy(last, logits, y, some, memory, z)
        other += backward(model, len(some), G) if len(G) else 0.0
    return value, other
