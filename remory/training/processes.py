"""One process, or the several that `accelerate launch` started."""

from datetime import timedelta

from accelerate import Accelerator, InitProcessGroupKwargs

from remory.model.loading import choose_device
from remory.settings import ModelSettings


def join_processes(settings: ModelSettings) -> tuple[Accelerator, ModelSettings]:
    """Join the run's other processes, if any. The returned settings name this one's device."""
    device = choose_device(settings.device)
    # The others wait while the first writes summaries, and for the one with the longest histories.
    patience = InitProcessGroupKwargs(timeout=timedelta(days=1))
    accelerator = Accelerator(cpu=device.type == "cpu", kwargs_handlers=[patience])
    if accelerator.num_processes > 1 and device.type != "cpu":
        device = accelerator.device
    return accelerator, settings.model_copy(update={"device": str(device)})
