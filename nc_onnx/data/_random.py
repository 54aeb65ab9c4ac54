"""Random values as a data source, for trying things out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nc_onnx.data._reading import Item, Reading
from nc_onnx.data._values import refuse_shape
from nc_onnx.errors import ConfigError, DataError, check_positive, suggest
from nc_onnx.interface.signature import PIXEL_MASK, Input, InputRole, check_size, shape_text


@dataclass(frozen=True)
class RandomData:
    """Random batches, which show that a model can be quantized but not how accurately.

    Args:
        count: The number of batches.
        shapes: Whole shapes by input name, to set the sizes of free axes.
        seed: The seed of the random numbers.
    """

    count: int = 16
    shapes: Mapping[str, Sequence[int]] | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_positive("count", self.count)
        check_positive("seed", self.seed, or_zero=True)
        if self.shapes is None:
            return
        if not isinstance(self.shapes, Mapping) or not all(
            isinstance(shape, Sequence) for shape in self.shapes.values()
        ):
            raise ConfigError(f"shapes must map input names to shapes, not {self.shapes!r}.")
        for name, shape in self.shapes.items():
            for size in shape:
                check_positive(f"Each size in the shape of {name!r}", size, or_zero=True)


def read_random(data: RandomData | str, reading: Reading) -> Iterator[Item]:
    """Yield random batches as `data` describes them. The word "random" stands for the defaults."""
    source = data if isinstance(data, RandomData) else RandomData()
    signature = reading.signature
    shapes = _shapes(source.shapes or {}, reading)
    listed = ", ".join(f"{name!r} {shape_text(shape)}" for name, shape in shapes.items())
    reading.notice(
        f"The samples are random data ({listed}). Ranges and accuracy measured on them say little "
        "about real use; give real samples for a model that you will ship."
    )
    random = np.random.default_rng(source.seed)
    for _ in range(source.count):
        yield Item({n: _draw(signature.inputs[n], shape, random) for n, shape in shapes.items()})


def _shapes(given: Mapping[str, Sequence[int]], reading: Reading) -> dict[str, tuple[int, ...]]:
    """Return the shape of each input to draw. Axes of one name get one size."""
    signature = reading.signature
    symbols: dict[int | str, int] = {}
    for name, shape in given.items():
        if name not in signature.inputs:
            raise DataError(f"shapes names no input: {name!r}. {suggest(name, signature.inputs)}")
        spec = signature.inputs[name]
        if not spec.fits(shape):
            refuse_shape(tuple(shape), spec)
        symbols.update((s, size) for s, size in zip(spec.shape or (), shape, strict=False) if s)
    shapes = {}
    for name, spec in signature.inputs.items():
        is_derived = signature.tokens and spec.role and not _is_wide_mask(spec)
        if name in given:
            shapes[name] = tuple(given[name])
        elif spec.is_optional or is_derived:
            continue
        elif spec.shape is None:
            raise DataError(f"Input {name!r} declares no shape. Give one in shapes.")
        else:
            shapes[name] = tuple(_size(spec, axis, symbols) for axis in range(len(spec.shape)))
        check_size(name, shapes[name])
    return shapes


def _is_wide_mask(spec: Input) -> bool:
    """Return whether the input is a mask of more than [batch, tokens], which cannot be derived."""
    return spec.role is InputRole.MASK and len(spec.shape or ()) > 2


def _size(spec: Input, axis: int, symbols: dict[int | str, int]) -> int:
    """Return a likely size for one axis, and note it in `symbols` if the axis has a name."""
    assert spec.shape is not None
    size = spec.shape[axis]
    if isinstance(size, int):
        return size
    if axis == spec.batch_axis:
        default = 1
    elif "channel" in size.lower():
        default = 3
    else:
        is_image = len(spec.shape) == 4 and {spec.fixed(1), spec.fixed(3)} & {1, 3}
        default = 224 if is_image and spec.role is None else 32
    return symbols.setdefault(size, default) if size else default


def _draw(spec: Input, shape: tuple[int, ...], random: np.random.Generator) -> object:
    """Return random values that the model can run on, such as indices within their table."""
    kind = "f" if spec.dtype is None else spec.dtype.kind
    value: np.ndarray
    if spec.role is InputRole.MASK or spec.name == PIXEL_MASK:
        value = np.ones(shape, bool)
    elif kind == "O":
        value = np.asarray(random.integers(0, 100, shape)).astype(str)
    elif kind not in "iub":
        value = random.random(shape, np.float32)
    elif spec.table_rows and spec.is_integer:
        value = random.integers(0, min(spec.table_rows, np.iinfo(str(spec.dtype)).max), shape)
    elif spec.dtype == np.uint8 and len(shape) > 2:
        value = random.integers(0, 256, shape)
    elif len(shape) < 2 and spec.is_integer:
        value = np.ones(shape, np.int64)  # Likely a count or a length, where 0 is unsafe.
    else:
        value = random.integers(0, 2, shape)
    return [value] if spec.is_sequence else value
