"""Where a network's numbers lie, as the tables of offsets that `product` takes.

A dense layer is a convolution with one pixel whose taps cover its whole input. A tile of samples has one workspace.
Images lie in it channels last, with a border of zeros. A plane of ones follows each layer's input, so the bias is one
more tap.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from torch import nn

CACHE = 2**19  # The bytes of a tile's workspace.
MOST_SAMPLES = 64


class Table(IntEnum):
    """Those that run over pixels have an equal run of entries for each sample."""

    INPUTS = 0  # Each input pixel, row by row.
    SOURCES = 1  # The input pixel under each output pixel. Those that are pooled together are neighbours here.
    OUTPUTS = 2  # Each output pixel, in the same order. It holds z, then the activation's slope, then ∂ℓ/∂z.
    TAPS = 3  # From a source to each number that the kernel takes.
    WEIGHTS = 4  # Each tap's row of θ.
    FLIPS = 5  # Where each row but the bias goes, as a column of the transposed weights.
    BACK_SOURCES = 6  # The first four tables again, for the product that gives ∂ℓ/∂input.
    BACK_OUTPUTS = 7
    BACK_TAPS = 8
    BACK_WEIGHTS = 9


class Layer(NamedTuple):
    pixels: int  # Of one sample's output, before pooling.
    window: int  # Pixels that are pooled into one.
    channels: int
    pitch: int  # The channels with their padding.
    taps: int
    input_pixels: int
    back_pixels: int
    back_taps: int
    back_width: int  # In a dense layer, the whole input with its padding.


SIZES = np.dtype([(name, np.int64) for name in Layer._fields])


class Layout:
    """`places` has the position in the kernel's θ of each of the module's parameters."""

    def __init__(self, module: nn.Module, shape: tuple[int, ...], lanes: int, tile: int) -> None:
        self.lanes, self.tile, self.used, self.size = lanes, tile, 0, 0
        self.ones: list[slice] = []
        layers = [layer for layer in module.children() if isinstance(layer, nn.Conv2d | nn.Linear)]
        if isinstance(layers[0], nn.Conv2d):
            channels, height, width = shape
            pitch = channels
        else:
            channels, height, width = int(np.prod(shape)), 1, 1
            pitch = self.padded(channels)
        self.lines = height, width * channels  # How a sample is copied in.
        sizes, tables, places = [], [], []
        for layer in layers:
            size, table, place = self.add(layer, channels, height, width, pitch)
            sizes.append(size)
            tables.append(table)
            places += place
            channels, pitch = size.channels, size.pitch
            height, width = (height // 2, width // 2) if size.window > 1 else (1, 1)
        self.sizes, self.places = np.array(sizes, SIZES), np.concatenate(places)
        longest = max(each.size for own in tables for each in own) + lanes  # A vector may be read past the end.
        self.tables = np.zeros((len(layers), len(Table), longest), np.int64)
        for into, own in zip(self.tables, tables, strict=True):
            for row, each in zip(into, own, strict=True):
                row[: each.size] = each.ravel()

    def padded(self, channels: int) -> int:
        """Whole vectors, and if many an odd number, since rows a power of two apart collide in the cache."""
        vectors = -(-channels // self.lanes)
        return self.lanes * (vectors | (vectors >= 16))

    def reserve(self, count: int) -> int:
        start, self.used = self.used, self.used + -(-count // self.lanes) * self.lanes
        return start

    def images(self, height: int, width: int, pitch: int, border: int) -> np.ndarray:
        """New room for a tile of images. Returns the positions of their pixels, [samples, height, width]."""
        shape = self.tile, height + 2 * border, width + 2 * border
        positions = self.reserve(math.prod(shape) * pitch) + pitch * np.arange(np.prod(shape)).reshape(shape)
        return positions[:, border : border + height, border : border + width]

    def add(
        self, layer: nn.Conv2d | nn.Linear, channels: int, height: int, width: int, pitch: int
    ) -> tuple[Layer, list[np.ndarray], list[np.ndarray]]:
        """A layer's sizes, its tables, and the places of its weight and its bias."""
        convolves, count, start = isinstance(layer, nn.Conv2d), len(layer.weight), self.used
        own_pitch, each = self.padded(count), np.arange(count)
        inputs = self.images(height, width, pitch, convolves)
        bias_tap = self.used - start
        self.ones.append(slice(self.reserve(bias_tap), self.used))
        if convolves:
            outputs = self.images(height, width, own_pitch, 1)
            shifts = (np.array([[-1], [0], [1]]) * (width + 2) + [-1, 0, 1]).reshape(9, 1)
            taps, back_taps = shifts * pitch + np.arange(channels), each - shifts * own_pitch
            back_sources, back_width = outputs, pitch
            flips = np.arange(9)[:, None] * count * pitch + np.arange(channels)
            sources, outputs = by_window(inputs), by_window(outputs)
        else:
            outputs = back_sources = self.images(1, 1, own_pitch, 0)
            sources, back_taps, back_width = inputs[:, 0, 0], each, height * width * pitch
            taps = flips = pitch * np.arange(height * width)[:, None] + np.arange(channels)
        weights = self.size + own_pitch * np.arange(taps.size + 1)
        self.size += own_pitch * len(weights)
        flipped = self.reserve(back_taps.size * back_width if start else 0)  # The first layer passes nothing back.
        back_outputs = self.images(1, back_sources[0].size, back_width, 0) if start else each
        tables = [inputs, sources, outputs, np.append(taps, bias_tap), weights, flipped + flips]
        tables += [back_sources, back_outputs, back_taps, flipped + back_width * np.arange(back_taps.size)]
        sizes = Layer(
            sources[0].size, 4 if convolves else 1, count, own_pitch, len(weights), height * width,
            back_sources[0].size, back_taps.size, back_width,
        )  # fmt: skip
        channels_first = weights[:-1].reshape(taps.shape).T.ravel()  # As PyTorch has them.
        return sizes, tables, [(each[:, None] + channels_first).ravel(), weights[-1] + each]


def by_window(pixels: np.ndarray) -> np.ndarray:
    """In the order of 2 × 2 windows. Pooling drops an odd last row or column."""
    samples, height, width = len(pixels), pixels.shape[1] // 2, pixels.shape[2] // 2
    return pixels[:, : 2 * height, : 2 * width].reshape(samples, height, 2, width, 2).transpose(0, 1, 3, 2, 4)


def fitted_layout(module: nn.Module, shape: tuple[int, ...], itemsize: int, lanes: int) -> Layout:
    """With as many samples in a tile as fit the cache, or as it takes to outweigh reading the weights."""
    one, two = (Layout(module, shape, lanes, tile) for tile in (1, 2))
    room = max(CACHE // itemsize, 2 * one.size) // (two.used - one.used)
    return Layout(module, shape, lanes, 1 << int(np.clip(room, 1, MOST_SAMPLES)).bit_length() - 1)
