"""The inputs of `titan plan`'s advice on how often to save: the user's figures, or stated assumptions."""

from dataclasses import dataclass

from titan.plan.predict import Prediction
from titan.spec.save_interval import SaveAdvice

# Meta's clusters are reported to fail every 7.9 hours on 1,024 GPUs (arXiv 2410.21680).
_GPU_HOURS_BETWEEN_FAILURES = 7.9 * 1024
_NODE_BYTES_PER_S, _STORAGE_BYTES_PER_S, _RESTART_S = 1e9, 20e9, 300
_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class Reliability:
    """What the user knows of the cluster. None stands for an assumption."""

    mtbf_hours: float | None = None
    save_seconds: float | None = None
    restart_seconds: float | None = None

    def advice(self, prediction: Prediction) -> SaveAdvice | None:
        """Returns None for a job on CPUs without a given failure rate, since no published one applies."""
        job, ranks = prediction.job, prediction.job.layout.world_size
        if self.mtbf_hours is None and not prediction.cluster.gpu:
            return None
        state_bytes = job.trained_parameters * (
            _BYTES[job.config.training.dtype] + 2 * _BYTES[job.config.optimizer.state_dtype]
        )
        nodes = -(-ranks // prediction.cluster.ranks_per_node)
        return SaveAdvice(
            3600 * (self.mtbf_hours or _GPU_HOURS_BETWEEN_FAILURES / ranks),
            self.save_seconds or state_bytes / min(nodes * _NODE_BYTES_PER_S, _STORAGE_BYTES_PER_S),
            self.restart_seconds or _RESTART_S,
        )

    def assumptions(self) -> list[str]:
        """Names each figure that the user has not given, with its option."""
        assumed = [
            (self.mtbf_hours, "the failure rate for each GPU that is reported of Meta's clusters (--mtbf-hours)"),
            (self.save_seconds, "a synchronous save at 1 GB/s a node, up to 20 GB/s (--save-seconds)"),
            (self.restart_seconds, "the restart's time (--restart-seconds)"),
        ]
        return [text for given, text in assumed if given is None]
