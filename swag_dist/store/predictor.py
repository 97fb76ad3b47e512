"""The predictor format (docs/formats.md): all that prediction needs besides the posterior."""

from collections.abc import Mapping
from typing import Any

from swag_dist.keys import tag
from swag_dist.store.documents import Format
from swag_dist.store.location import Location
from swag_dist.store.snapshot import Manifest

FORMAT = Format("predictor", 1)
FILE = "predictor.json"


def posterior_tag(manifest: Manifest) -> str:
    """Ties a predictor to the snapshot whose draws its BatchNorm statistics belong to."""
    return tag([[shard["crc32"] for shard in chain["mean"]] for chain in manifest["chains"]])


def write_predictor(folder: Location, record: Mapping[str, Any]) -> None:
    """Commit the record, and then delete the statistics of any former one."""
    FORMAT.write(folder / FILE, record)
    named = {file["path"] for method in record["methods"].values() for file in method["batchnorm"]}
    for name in folder.children():
        if name.startswith("batchnorm-") and name not in named:
            (folder / name).delete()
