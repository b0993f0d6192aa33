"""The device fence, and the settings that keep CUDA's memory use and rounding in check."""

from __future__ import annotations

import os

from fbankd_core.errors import SetupError, describe
from fbankd_core.sizes import GIB, MIB, format_size

# The driver reports what is in use on the whole card. On a shared card that overstates our context, so cap it.
CONTEXT_CEILING = GIB
LATE_KERNELS = 128 * MIB  # CUDA loads a kernel at its first use, outside torch's allocator
LEAST_WORKING_BYTES = 64 * MIB


def count_devices() -> int:
    """The number of usable cards, at least one; otherwise an error that says why there is none."""
    try:
        import torch
    except Exception as error:
        raise SetupError(f"torch does not import ({describe(error)})", code="device_unavailable") from error
    if torch.version.cuda is None:
        raise SetupError(f"torch {torch.__version__} is a CPU build; install a CUDA build", code="device_unavailable")
    if not torch.cuda.is_available():
        detail = "torch sees no CUDA card; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise SetupError(detail, code="device_unavailable")
    return torch.cuda.device_count()


def fence(device: str, budget: int) -> int:
    """Limit torch's allocator to what `budget` leaves beside the context, and return that.

    Call it before sizing an engine, and again after warm-up, when the context has grown.
    """
    # torch reads both once. On Hopper it would keep 32 MiB for each stream, and NVIDIA's images force TF32 on.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:2")
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
    cards, index = count_devices(), int(device.partition(":")[2] or 0)
    if index >= cards:
        raise SetupError(f"there is no {device}: torch sees {cards} card(s)", code="device_unavailable")
    import torch

    try:
        torch.cuda.set_device(index)
        torch.cuda.empty_cache()  # a lower fence stops growth, but takes back nothing that warm-up left cached
        free, total = torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        detail = f"{device} cannot be opened ({describe(error)}); check in nvidia-smi that it is not full or exclusive"
        raise SetupError(detail, code="device_unavailable") from error
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.cufft_plan_cache[index].max_size = 4
    context = min(total - free - torch.cuda.memory_reserved(index), CONTEXT_CEILING) + LATE_KERNELS
    if budget - context < LEAST_WORKING_BYTES:
        raise SetupError(
            f"{format_size(budget)} of {device} is too little for a worker: the CUDA context takes "
            f"{format_size(context)} and the smallest tile {format_size(LEAST_WORKING_BYTES)}; give --device-budget "
            f"at least {format_size(context + LEAST_WORKING_BYTES + LATE_KERNELS)} for each worker on the card",
            code="device_budget_too_small",
        )
    torch.cuda.set_per_process_memory_fraction(min(1.0, (budget - context) / total), index)
    return budget - context
