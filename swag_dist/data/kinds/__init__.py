"""The kinds of data. Each is a subclass of `Spec`, and together they form a union tagged by `kind`."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from swag_dist.data.spec import Spec
from swag_dist.errors import UsageError

# `pack` takes the first that recognises its source. A kind is imported only when it is needed.
KINDS = {
    "language": "language.kind:Language",
    "text": "text:Text",
    "text_table": "text:TextTable",
    "table": "table.kind:Table",
    "image_arrays": "images.kind:ImageArrays",
    "arrays": "arrays:Arrays",
    "masks": "masks:Masks",
    "images": "images.kind:Images",
    "features": "features:Features",
}


def kind_named(name: str) -> type[Spec]:
    if name not in KINDS:
        raise UsageError(f"This release has no kind of data called {name!r}. Upgrade swag-dist.")
    kind: type[Spec] = pkgutil.resolve_name(f"{__name__}.{KINDS[name]}")
    return kind


def read_spec(stored: Mapping[str, Any]) -> Spec:
    return kind_named(stored["kind"]).model_validate(stored)
