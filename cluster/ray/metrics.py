"""A job's progress as Ray's metrics, which its dashboard and Prometheus show."""

from collections.abc import Sequence

from ray.util.metrics import Counter, Gauge

from ...actors.mesh import WorkerAddress
from ...core.steps import Commit


class JobMetrics:
    """Ray's gauges and counters for one cluster. The driver updates them at each commit."""

    def __init__(self, cluster: str) -> None:
        own, by_worker = ("cluster",), ("cluster", "rank", "host")
        self._tags = {"cluster": cluster}
        self._step = Gauge("stampflow_step", "The steps that are committed.", own)
        self._steps = Gauge("stampflow_steps", "The steps that the job asks for.", own)
        self._workers = Gauge("stampflow_workers", "The workers that the job has.", own)
        self._loss = Gauge("stampflow_loss", "The latest loss.", (*own, "metric"))
        self._step_s = Gauge("stampflow_step_seconds", "The time of a step.", by_worker)
        self._wait_s = Gauge("stampflow_wait_seconds", "Its part spent waiting.", by_worker)
        self._sent = Counter("stampflow_sent_bytes", "The bytes sent to peers.", by_worker)

    def record(
        self,
        commits: Sequence[Commit],
        addresses: Sequence[WorkerAddress],
        start: int,
        n_steps: int,
    ) -> None:
        step = commits[0].progress.step
        self._step.set(step, self._tags)
        self._steps.set(n_steps, self._tags)
        self._workers.set(len(commits), self._tags)
        for name, value in commits[0].loss.items():
            self._loss.set(value, self._tags | {"metric": name})
        for rank, (commit, address) in enumerate(zip(commits, addresses, strict=True)):
            tags = self._tags | {"rank": str(rank), "host": address.host}
            for gauge, seconds in zip((self._step_s, self._wait_s), commit.seconds, strict=True):
                gauge.set(seconds / max(step - start, 1), tags)
            if commit.sent_bytes:
                self._sent.inc(commit.sent_bytes, tags)
