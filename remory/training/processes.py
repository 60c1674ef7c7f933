"""One process, or the several that `accelerate launch` started."""

from datetime import timedelta

import torch
from accelerate import Accelerator, InitProcessGroupKwargs

from remory.model.loading import choose_device
from remory.settings import ModelSettings


def join_processes(settings: ModelSettings) -> tuple[Accelerator, ModelSettings]:
    """Join the run's other processes, if any.

    The returned settings name this one's device.
    If they left the dtype open, it is the device's fastest.
    """
    device = choose_device(settings.device)
    # The others wait while the first writes summaries, and for the one with the longest histories.
    patience = InitProcessGroupKwargs(timeout=timedelta(days=1))
    accelerator = Accelerator(cpu=device.type == "cpu", kwargs_handlers=[patience])
    if accelerator.num_processes > 1 and device.type != "cpu":
        device = accelerator.device
    update = {"device": str(device)}
    if settings.dtype == "auto" and device.type == "cpu" and _cpu_has_bfloat16():
        update["dtype"] = "bfloat16"
    return accelerator, settings.model_copy(update=update)


def _cpu_has_bfloat16() -> bool:
    """With these instructions it is over twice as fast as float32. Without them it is slower."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
