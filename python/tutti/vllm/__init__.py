"""A plugin that sends vLLM's tensor-parallel all-reduce to Tutti: VLLM_PLUGINS=tutti vllm serve ..."""

from __future__ import annotations

import logging

KNOWN_RELEASES = ("0.36",)

_THEIRS = "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"
_OURS = "tutti.vllm._communicator.TuttiCommunicator"


def _step_aside(reason: str) -> None:
    logging.getLogger("vllm.tutti").warning("Tutti leaves the all-reduce to vLLM: %s", reason)


def _choose_communicator(platform: type) -> str:
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config and config.parallel_config.enable_elastic_ep:
        _step_aside("elastic expert parallelism takes no other communicator")
        return _THEIRS
    return _OURS


def register() -> None:
    """vLLM calls this in each of its processes. It loads all plugins by default, so this one waits to be named."""
    import vllm.envs

    if "tutti" not in (vllm.envs.VLLM_PLUGINS or ()):
        return
    if ".".join(vllm.__version__.split(".")[:2]) not in KNOWN_RELEASES:
        _step_aside(f"the plugin knows vLLM {', '.join(KNOWN_RELEASES)}, but this is {vllm.__version__}")
        return
    from vllm.platforms import current_platform

    name = current_platform.get_device_communicator_cls()
    if name == _THEIRS:
        type(current_platform).get_device_communicator_cls = classmethod(_choose_communicator)
    elif name != _OURS:
        _step_aside(f"this platform's communicator is {name}")
