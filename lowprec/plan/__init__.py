"""What tables will cost each rank, worked out without allocating them."""

from lowprec.plan.costs import Cost
from lowprec.plan.job import Table
from lowprec.plan.planner import estimate
from lowprec.plan.report import Plan

__all__ = ["Cost", "Plan", "Table", "estimate"]
