"""Shapes as the shape function of an op in Python sees them, before all sizes are known."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from tenon import _native

Sizes = tuple[int, ...]
"""The runtime's form, in which a size of UNKNOWN_SIZE or less is unknown, and equal ones below it are equal."""

_MAX_RANK = 16


class NotYet(BaseException):
    """Ends a shape function that asks about an unknown size. It is called again once that is known."""


class _Unknown:
    """Arithmetic on it gives another. Passed on as it is, it keeps its identity."""

    def __init__(self, raw: int = _native.UNKNOWN_SIZE) -> None:
        self.raw = raw

    def _compute(self, _: object = None) -> "_Unknown":
        return _Unknown()

    def _ask(self, _: object = None) -> NoReturn:
        raise NotYet

    def __repr__(self) -> str:
        return "?"

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = __neg__ = __abs__ = _compute
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = __ceil__ = __floor__ = _compute
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __float__ = __hash__ = _ask


def from_sizes(sizes: Sizes | None) -> tuple[Any, ...] | None:
    return None if sizes is None else tuple(size if size > _native.UNKNOWN_SIZE else _Unknown(size) for size in sizes)


def to_sizes(name: str, shape: Any) -> Sizes:
    """Of what a shape function gives for one output."""

    def raw(size: Any) -> int:
        if size is None or isinstance(size, _Unknown):
            return _native.UNKNOWN_SIZE if size is None else size.raw
        if not hasattr(size, "__index__") or not 0 <= size < 2**62:
            raise _native.Error(f"the shape function gives {shape!r} for {name}; expected sizes from 0 up, or None")
        return operator.index(size)

    if not isinstance(shape, Sequence) or len(shape) > _MAX_RANK:
        raise _native.Error(f"the shape function gives {shape!r} for {name}; expected a tuple of up to 16 sizes")
    return tuple(raw(size) for size in shape)


def fits(shape: Sizes, sizes: Sizes | None) -> bool:
    if sizes is None:
        return True
    return len(shape) == len(sizes) and all(
        b <= _native.UNKNOWN_SIZE or a == b for a, b in zip(shape, sizes, strict=True)
    )
