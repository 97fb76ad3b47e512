"""The predictor format (docs/reference/formats.md): all that prediction needs besides the posterior."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from swag_dist.core.store.documents import File, Format, interpreting
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import PREDICTOR_FILE, RunFolder
from swag_dist.core.store.snapshot import Manifest, Snapshot
from swag_dist.core.store.tensors import files_in, map_file
from swag_dist.errors import FormatError
from swag_dist.keys import tag

FORMAT = Format("predictor", 4)


class Record(BaseModel):
    """A part of a stored document."""

    model_config = ConfigDict(frozen=True)


class Recipe(Record):
    """Says which draws make a prediction. Draw i of a mixture comes from chain i mod C."""

    mixture: bool
    scale: float
    rank: int | None
    draws: int
    seed: int


class StageRecord(Record):
    """One stage of a cascade."""

    draws: int  # that an example has had after it, besides the mean
    threshold: float | None  # an example goes on if its uncertainty is above this
    temperature: float  # for the examples that end here


class EnsembleRecord(Record):
    """A recipe with its draws' BatchNorm statistics, or each member's whole state, or a cascade, trees or a blend."""

    recipe: Recipe | None = None
    batchnorm: list[File] = []  # tensors named `draw/buffer`
    weights: list[File] = []  # one record a member
    stages: list[StageRecord] = []
    parts: list[
        "EnsembleRecord"
    ] = []  # a cascade's mean and its draws, or a blend's network and its trees
    trees: File = None
    trees_weight: float | None = None  # in a blend

    @property
    def network_recipe(self) -> Recipe | None:
        """The recipe of its draws or, for a blend, of its network's."""
        return self.recipe if self.trees_weight is None else self.parts[0].recipe

    @property
    def files(self) -> list[File]:
        return [
            *files_in(*self.batchnorm, *self.weights, self.trees),
            *(f for part in self.parts for f in part.files),
        ]


class ConformalRecord(Record):
    """The thresholds of conformal sets or intervals."""

    kind: Literal["marginal", "per_class", "adaptive", "classes", "labels"]
    thresholds: list[float]
    level: float | None = None


class MethodRecord(Record):
    """One way to predict."""

    ensemble: EnsembleRecord
    temperature: float
    temperature_slope: float = 0.0  # by which it rises with the draws' disagreement
    conformal: ConformalRecord | None
    knots: list[tuple[float, float]] = []  # that recalibrate a regression's quantiles
    choice_temperature: float = (
        1.0  # a language model's, on the log-likelihoods of a question's choices
    )
    outputs: list[tuple[str, bool]]  # each column's name, and whether it is text
    caveats: list[str] = []  # what `predict` warns of
    splits_uncertainty: bool = True
    # Each validation example's `doubt`, `error`, any `predicted` class, and whether it is `held_out`.
    outcomes: File = None

    @property
    def files(self) -> list[File]:
        return self.ensemble.files + ([self.outcomes] if self.outcomes else [])


class FamiliarityRecord(Record):
    """What `unfamiliarity` is computed from, for all methods alike."""

    level: float
    weights: list[float]
    file: File  # the tensors of a `Reference`, and the `held_out` examples' scores
    network: EnsembleRecord | None  # that gives the features or the uncertainty, if one is needed


class ColumnsRecord(Record):
    """What `monitor` compares a table with."""

    counts: dict[str, list[int]]  # of training rows, in the bins of the spec's `histograms`
    independent: float  # as how many rows they count, given their copies and groups
    importance: dict[str, float]


class PredictorRecord(Record):
    """`predictor.json`."""

    model: dict[str, Any]  # the config's section
    seed: int  # with which the model is built
    task: str | None
    task_args: dict[str, Any] = {}
    spec: dict[str, Any]
    batch_size: int
    posterior: str  # its `posterior_tag`
    default: str
    methods: dict[str, MethodRecord]
    code: list[str] = []  # the files in the run's code folder
    sharded_bytes: int | None = None  # of the model and one draw, if the run was sharded
    blocks: list[str] | None = None  # its scaling.blocks
    needs_model: bool = False  # `calibrate` wrote it, so only its user can build the model
    familiarity: FamiliarityRecord | None = None
    columns: ColumnsRecord | None = None
    backbone: File = None  # the weights of a frozen one

    @property
    def files(self) -> list[File]:
        files = [file for method in self.methods.values() for file in method.files]
        if familiarity := self.familiarity:
            files += [familiarity.file, *(familiarity.network.files if familiarity.network else ())]
        return files + ([self.backbone] if self.backbone else [])


def posterior_tag(manifest: Manifest) -> str:
    """Ties a predictor to the snapshot whose draws its BatchNorm statistics belong to."""
    return tag([[shard["crc32"] for shard in chain["mean"]] for chain in manifest["chains"]])


def write_predictor(folder: Location, record: PredictorRecord) -> None:
    """Write the record, and delete the files that it doesn't name."""
    FORMAT.write(folder / PREDICTOR_FILE, record.model_dump())
    named = {file["path"] for file in record.files}
    for name in set(folder.children()) - named - {PREDICTOR_FILE}:
        (folder / name).delete()


def read_predictor(folder: Location) -> PredictorRecord:
    """Read and verify `predictor.json` in a folder."""
    body = FORMAT.read(folder / PREDICTOR_FILE)
    with interpreting(folder / PREDICTOR_FILE):
        return PredictorRecord.model_validate(body)


def open_snapshot(run: RunFolder, record: PredictorRecord) -> Snapshot:
    """The run's posterior, which must be the one that the predictor was made for."""
    snapshot = Snapshot.open(run.posterior)
    if record.posterior != posterior_tag(snapshot.manifest):
        raise FormatError(f"The predictor belongs to another posterior than {run.posterior}.")
    return snapshot


def verify_predictor(run: RunFolder, evaluation: RunFolder) -> None:
    """Raise FormatError unless the predictor and the code that it names are whole."""
    record = read_predictor(evaluation.predictor)
    open_snapshot(run, record)
    for file in record.files:
        map_file(evaluation.predictor, file)
    for path in record.code:
        if not (run.code / path).exists():
            raise FormatError(f"{run.code / path} is missing.")
