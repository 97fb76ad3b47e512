"""What `pack` prints of the data that it has written."""

from collections.abc import Sequence

from swag_dist.data.index import Dataset, Spec
from swag_dist.errors import listing
from swag_dist.store.location import Location
from swag_dist.terminal import Terminal


def _task_in_words(spec: Spec) -> str:
    if spec.text and spec.is_language:
        return (
            f"Language modelling for {spec.text.name}, in blocks of {spec.target_shape[0]} tokens"
        )
    if spec.labels:
        return f"Multilabel classification, {len(spec.labels)} labels: {listing(spec.labels, 12)}"
    if spec.classes:
        what = "Segmentation" if spec.has_masks else f"Classification of {spec.target}"
        return f"{what}, {len(spec.classes)} classes: {listing(spec.classes, 12)}"
    means = listing(f"{mean:.6g}" for mean in spec.target_means or [spec.target_mean])
    spreads = listing(f"{std:.6g}" for std in spec.target_stds or [spec.target_std])
    what = f"the logarithm of {spec.target}" if spec.log_target else spec.target
    if len(spec.target_shape) > 1:
        return f"A target of shape {spec.target_shape}, which needs a task of your own"
    return f"Regression of {what}, mean {means}, spread {spreads}"


def show_packed(
    terminal: Terminal, packed: Dataset, columns: Sequence[tuple[str, str]], out: Location
) -> None:
    """`columns` says what became of each of a table's."""
    terminal.end_progress()
    width = min(30, max((len(name) for name, _ in columns), default=0))
    for name, description in columns:
        terminal.say(f"  {name:{width}}  {description}")
    counts = ", ".join(f"{shards.examples:,} {name}" for name, shards in packed.splits.items())
    terminal.say(f"Packed {counts} examples to {out}")
    if not columns:
        fields = packed.spec.inputs.items()
        terminal.say(f"Inputs: {listing(f'{n} {f.dtype}{f.shape}' for n, f in fields)}")
    terminal.say(_task_in_words(packed.spec))
    for remark in packed.remarks:
        terminal.explain(remark)
    are_grouped = any(shards.groups is not None for shards in packed.splits.values())
    if are_grouped or (packed.spec.table and packed.spec.table.time):
        terminal.say("--random-split holds out single examples at random instead.")
    for warning in packed.warnings:
        terminal.warn(warning)
