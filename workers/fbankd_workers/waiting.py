"""Waiting for work that cannot be taken back."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


async def to_the_end(future: asyncio.Future[Result]) -> Result:
    """Await `future`. A cancellation takes effect only once it is done, so what it uses is not freed under it."""
    cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        future.exception()  # marks it as seen
        raise asyncio.CancelledError
    return future.result()


async def in_thread(function: Callable[..., Result], *arguments: Any) -> Result:
    return await to_the_end(asyncio.get_running_loop().run_in_executor(None, function, *arguments))
