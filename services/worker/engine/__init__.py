"""Scheduling and the step loop. Only the runner that it is handed touches a tensor."""
