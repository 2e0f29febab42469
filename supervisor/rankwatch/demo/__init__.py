"""The demo's training script."""
