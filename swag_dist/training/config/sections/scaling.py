"""The config's section `scaling`."""

from typing import Annotated, Literal

from pydantic import Field

from swag_dist.training.config.sections.base import Count, Natural, NonNegative, Positive, Section


class ScalingConfig(Section):
    """The workers. These may change when a run is resumed."""

    workers: Count = 1
    """Ray Train workers, each with one GPU if there are GPUs. `--no-ray` ignores it."""
    sharding: Literal["none", "fsdp"] = "none"
    """`fsdp` shards the model, its optimiser and each draw over a chain's workers with FSDP2. Set it
    if the model doesn't fit on one. See [large models](../guides/large-models.md)."""
    blocks: Annotated[list[str], Field(min_length=1)] | None = None
    """The modules that are gathered one at a time, by class or by name, as in `[LlamaDecoderLayer]`
    or `["layers.*"]`. By default they are the entries of the model's lists of layers."""
    min_workers: Count | None = None
    """Start, or go on after a lost node, with as few workers as this, and grow when nodes arrive.
    By default the job waits for all."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu` uses gloo, and `cuda` uses NCCL. `auto` takes GPUs if there are any, or if the
    cluster's autoscaler starts one when asked."""
    cpus_per_worker: Positive = 1
    """The CPUs that each worker reserves, and so its torch threads. It may be a fraction."""
    address: str | None = None
    """A Ray cluster's `host:port`; by default `RAY_ADDRESS`. Without one, Ray is started on this
    machine."""
    max_failures: Natural = 3
    """How many restarts in a row may fail before the job gives up. Each new checkpoint starts the
    count again."""
    stall_seconds: Annotated[float, Field(ge=5)] | None = 600
    """Restarts the job if a worker gives no sign of life, or a training step or a sharded forward pass
    doesn't end, for this long. Saving may take longer. `null` turns it off, as a debugger needs."""
    wait_seconds: NonNegative = 300
    """How long to wait for a cluster to have enough nodes. Raise it if nodes start slowly."""
