"""Supplies tasks that need length. Each draws problems without end, and only the answers are scored."""

from relpos_jax.data.tasks import built_in as built_in
from relpos_jax.data.tasks.registry import TASKS, register_task
from relpos_jax.data.tasks.task import Task

__all__ = ["TASKS", "Task", "register_task"]
