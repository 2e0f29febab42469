"""Checks of this machine that are worth making before a job waits in a queue."""
