"""Recognise the launcher; start, relay and end a process tree."""
