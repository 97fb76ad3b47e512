"""The engine's kinds of data, arrays and images, and the lookup of any kind in `plugins.KINDS`."""

from collections.abc import Mapping
from typing import Any

from swag_dist.errors import UsageError
from swag_dist.plugins import KINDS, load
from swag_dist.training.data.spec import Spec


def kind_named(name: str) -> type[Spec]:
    """Import the subclass of `Spec` that has this name."""
    if name not in KINDS:
        raise UsageError(f"This release has no kind of data called {name!r}. Upgrade swag-dist.")
    kind: type[Spec] = load(KINDS[name])
    return kind


def read_spec(stored: Mapping[str, Any]) -> Spec:
    """Make a spec from its stored form."""
    return kind_named(stored["kind"]).model_validate(stored)
