"""The checks before a launch of `titan micro`, whose config is not that of a training job."""

from pathlib import Path

from titan.micro.torchrec_install import check_torchrec
from titan.runtime.disks import check_writable
from titan.spec.micro import MicroConfig, OptimizerConfig


def preflight_micro(config: MicroConfig, local_ranks: int) -> str:
    """Raises `InputError` for a microbenchmark that cannot run on this node. Returns the device type."""
    if not isinstance(config, OptimizerConfig):
        check_torchrec()

    from titan.micro.run import find_benchmark
    from titan.runtime.world import check_gpu_count, device_type
    from titan.train.requirements import check_compiler

    device = device_type(config.job.device)
    if device == "cuda":
        check_gpu_count(local_ranks)
    if isinstance(config, OptimizerConfig) and config.compile.enable:
        check_compiler(config.compile.backend, device)
    check_writable(Path(config.job.dump_folder, "runs"))
    find_benchmark(config)  # imports it
    return device
