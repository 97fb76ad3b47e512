"""Finds out as training starts whether `calibrate` will be able to score the model at its end."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.data.batch import as_model_takes
from swag_dist.errors import UsageError
from swag_dist.own_loop.batches import BatchReader
from swag_dist.own_loop.describing import model_output
from swag_dist.posterior.derived import restoring_modes

_OTHER_SCALE = 2.0  # a ratio of spreads, which augmentation doesn't reach


def try_first_batch(
    name: str, model: nn.Module, batches: Iterable[Any], prepare: Callable[[Any], Any] | None
) -> None:
    """Run it as `calibrate` will. The model's modes and the generator stay as they are."""
    weight = next(own for own in model.parameters() if own.is_floating_point())
    with restoring_modes(model), torch.random.fork_rng(devices=[]):
        for given in batches:
            batch = BatchReader(model.eval(), prepare)(name, given)
            model_output(model, as_model_takes(batch, weight))
            return


@contextmanager
def first_inputs(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Fills with the input of the first layer with weights that runs, under that layer's name."""
    found: dict[str, Tensor] = {}
    names = {own: n for n, own in model.named_modules() if list(own.parameters(recurse=False))}

    def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if not found and inputs and isinstance(inputs[0], Tensor):
            found[names[module]] = inputs[0].detach().clone()

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_pre_hook(note))
        yield found


def refuse_other_inputs(scored: dict[str, Tensor], trained: dict[str, Tensor]) -> None:
    """Each is from `first_inputs` on the same batch: in `forward`, and in the training step."""
    for name in scored.keys() & trained.keys():
        if not (scored[name].is_floating_point() and trained[name].is_floating_point()):
            continue
        (ours, our_mean), (theirs, their_mean) = (
            torch.std_mean(own[name].float()) for own in (scored, trained)
        )
        is_scaled = max(ours, theirs) > _OTHER_SCALE * min(ours, theirs)
        if is_scaled or abs(our_mean - their_mean) > _OTHER_SCALE * max(ours, theirs):
            raise UsageError(
                f"The training step gives {name or 'the model'} inputs with a mean of {their_mean:.3g} and a "
                f"spread of {theirs:.3g}, but `forward` gives it {our_mean:.3g} and {ours:.3g}, so the "
                "scores would be wrong. Move that scaling into `forward` or `on_after_batch_transfer`."
            )
