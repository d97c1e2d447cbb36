"""Will it fit, and how should it be split? Memory and speed for every layout, from traces of the model itself."""

from torchtitan_like.tools.plan.job import Job, draft_job
from torchtitan_like.tools.plan.search import Entry, Planner

__all__ = ["Entry", "Job", "Planner", "draft_job"]
