"""Ranks, GPUs and host memory, turned into events."""
