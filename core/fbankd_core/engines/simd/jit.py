"""How the kernel's functions are compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def step(function: Function) -> Function:
    """A part of the kernel, which Python never calls; leaving out its wrappers halves the compile time."""
    return cast(Function, numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function))


def entry(function: Function) -> Function:
    """The kernel itself, cached on disk where some folder is writable."""
    try:
        return cast(Function, numba.njit(error_model="numpy", nogil=True, cache=True)(function))
    except RuntimeError:
        return cast(Function, numba.njit(error_model="numpy", nogil=True)(function))
