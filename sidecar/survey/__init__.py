"""Gathers what the planner needs and assembles the plan, for `plan`, `exec` and HTTP."""
