"""SLURM, and agreement between nodes."""
