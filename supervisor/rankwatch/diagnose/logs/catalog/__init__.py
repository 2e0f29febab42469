"""The built-in signatures. Where several match one error, the earliest here wins, so the specific come first."""

from rankwatch.diagnose.logs.catalog import gpus, network, outside, process, resources

BUILT_IN = (
    *outside.SCHEDULER,
    *gpus.HARDWARE,
    *gpus.SETUP,
    *network.NOT_REALLY_MEMORY,
    *gpus.MEMORY,
    *resources.EXHAUSTED,
    *process.CHECKPOINTS,
    *process.ENVIRONMENT,
    *process.WORKERS,
    *process.DDP,
    *gpus.ERRORS,
    *network.COLLECTIVES,
    *network.MEETING,
    *network.TRANSPORT,
    *outside.STOPS,
    *process.CRASHES,
)
