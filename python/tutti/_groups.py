"""Groups, and the rule that a call which fails inside one fails it as a whole."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar, cast

from . import _native
from ._errors import ArgumentError

F = TypeVar("F", bound=Callable[..., Any])


@contextmanager
def group() -> Iterator[None]:
    """Notes this thread's calls, and runs them together at the end of the block.

    None runs if an exception leaves the block, or if one of them raised, even though the program caught that.
    """
    try:
        _native.group_start()
        yield
    except BaseException:
        _native.group_end(False)
        raise
    _native.group_end(True)


def fails_group(call: F) -> F:
    """What the call raises also fails the thread's open group. _native.run() sees to that itself, which is faster."""

    @functools.wraps(call)
    def guarded(*arguments: object, **keywords: object) -> object:
        try:
            return call(*arguments, **keywords)
        except BaseException as exception:
            _native.group_fail(exception)
            raise

    return cast(F, guarded)


@fails_group
def refuse(message: str) -> NoReturn:
    raise ArgumentError(message)
