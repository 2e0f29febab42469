"""A verdict and the run's history, turned into a plan for the next attempt."""
