"""Checks for the calls of a model's layers, to which an array's shape matters."""

from __future__ import annotations

from ._errors import ArgumentError

FLOAT_TYPES = {"float16": 6, "float32": 7, "bfloat16": 9}  # tutti_type


def parse_float_type(call: str, name: str, dtype: object) -> int:
    found = FLOAT_TYPES.get(str(getattr(dtype, "__name__", dtype)).removeprefix("torch."))
    if found is None:
        raise ArgumentError(f"{call}: {name} is {dtype!r}; it must be float16, bfloat16 or float32")
    return found


def check_shape(call: str, name: str, array: object, shape: tuple[int | None, ...]) -> tuple[int, ...]:
    """Gives the array's shape. None stands for any length."""
    found = tuple(getattr(array, "shape", ()))
    if len(found) != len(shape) or any(wanted not in (None, length) for wanted, length in zip(shape, found)):
        wanted = ", ".join("any" if length is None else str(length) for length in shape)
        raise ArgumentError(f"{call}: {name} has the shape {list(found)}, but it must be [{wanted}]")
    return found
