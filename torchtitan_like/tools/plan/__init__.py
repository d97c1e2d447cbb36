"""Will it fit, and how should it be split? Memory and speed for every layout, from traces of the model itself."""

from torchtitan_like.tools.plan.job import PlannedJob, plan_job
from torchtitan_like.tools.plan.search import Candidate, Planner

__all__ = ["Candidate", "PlannedJob", "Planner", "plan_job"]
