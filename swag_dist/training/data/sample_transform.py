"""Runs a user's `data.transform` on each decoded example of shards."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError, listing
from swag_dist.keys import derive_seed
from swag_dist.training.data.examples import Examples, count
from swag_dist.training.data.spec import Spec
from swag_dist.training.seeding import generators_kept, seed_generators
from swag_dist.user_code import import_object, wrap_user_errors


class SampleTransform:
    """Applies the spec's `sample_transform`, which may change an example's values but not their shape or type."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._name = spec, str(spec.sample_transform)
        self._function = import_object(self._name)

    def __call__(self, examples: Examples, uniforms: NDArray[Any] | None) -> Examples:
        """Transform a block of examples. Those that train have `uniforms`, from which each gets its seed."""
        names = [name for name in (*self._spec.inputs, "y") if name in examples]
        changed = {name: np.array(examples[name]) for name in names}
        with wrap_user_errors(f"The transform {self._name}"), generators_kept():
            for row in range(count(examples)):
                seed_generators(
                    0 if uniforms is None else derive_seed(uniforms[row].tobytes().hex())
                )
                sample = {name: changed[name][row] for name in names}
                if "x" in sample:
                    sample["x"] = self._spec.for_transform(sample["x"])
                self._store(self._function(sample, uniforms is not None), changed, row)
        return examples | changed

    def _store(self, sample: Any, changed: Examples, row: int) -> None:
        if not isinstance(sample, dict) or changed.keys() - sample.keys():
            raise UsageError(
                f"{self._name} should return the sample, a dict of {listing(changed)}."
            )
        for name, stored in changed.items():
            values = (
                self._spec.from_transform(sample[name]) if name == "x" else np.asarray(sample[name])
            )
            is_rounded = values.dtype.kind == "f" and stored.dtype.kind != "f"
            if values.shape != stored.shape[1:] or is_rounded:
                raise UsageError(
                    f"{self._name} turns {name} from {stored.dtype} {stored.shape[1:]} into {values.dtype} "
                    f"{values.shape}, but must keep its shape and type. Set the size with data.image_size, and leave "
                    "the normalising to the job."
                )
            stored[row] = values
