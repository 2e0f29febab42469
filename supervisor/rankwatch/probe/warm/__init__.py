"""Warm restart: a spare launcher and spare ranks that have done their imports, and wait.

A live rank notes what it imports (`recipe`). A spare does the same imports before any of its program runs
(`preload`), and waits (`spare`). Once released, the launcher runs as usual, with the job's real options and
rendezvous, and is handed the waiting ranks in place of the ones that it asks for (`adoption`).
"""
