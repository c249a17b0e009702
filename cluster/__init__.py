"""The driver: it starts or joins Ray, places workers, schedules steps and commits them."""

from .cluster import Cluster

__all__ = ["Cluster"]
