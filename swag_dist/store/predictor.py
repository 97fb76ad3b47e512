"""The predictor format (docs/formats.md): all that prediction needs besides the posterior."""

from typing import Any

from swag_dist.errors import FormatError
from swag_dist.keys import tag
from swag_dist.store.arrow import map_file
from swag_dist.store.documents import Format, interpreting
from swag_dist.store.location import Location
from swag_dist.store.run import PREDICTOR_FILE, RunFolder
from swag_dist.store.snapshot import Manifest, Snapshot

FORMAT = Format("predictor", 2)
FILE = PREDICTOR_FILE


def posterior_tag(manifest: Manifest) -> str:
    """Ties a predictor to the snapshot whose draws its BatchNorm statistics belong to."""
    return tag([[shard["crc32"] for shard in chain["mean"]] for chain in manifest["chains"]])


def read_predictor(folder: Location) -> dict[str, Any]:
    """Read the record, in the form of the newest version."""
    record = FORMAT.read(folder / FILE)
    with interpreting(folder / FILE):
        for method in record["methods"].values():
            if "conformal_threshold" in method:  # version 1
                threshold = method.pop("conformal_threshold")
                marginal = {"kind": "marginal", "thresholds": [threshold]}
                method["conformal"] = None if threshold is None else marginal
    return record


def verify_predictor(run: RunFolder, evaluation: RunFolder) -> None:
    """Raise FormatError unless the predictor and the code that it names are whole."""
    record = read_predictor(evaluation.predictor)
    if record["posterior"] != posterior_tag(Snapshot.open(run.posterior).manifest):
        raise FormatError(
            f"{evaluation.predictor / FILE} belongs to another posterior than {run.posterior}."
        )
    for method in record["methods"].values():
        for file in method["batchnorm"]:
            map_file(evaluation.predictor, file)
    for path in record.get("code", ()):
        if not (run.code / path).exists():
            raise FormatError(f"{run.code / path} is missing.")
