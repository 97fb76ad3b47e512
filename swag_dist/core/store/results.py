"""`results.json` (docs/reference/formats.md), which `train`, `evaluate` and `calibrate` all write."""

from typing import Any, Literal

from pydantic import BaseModel

from swag_dist.core.store.documents import File, Format, without_nan

FORMAT = Format("results", 2, sealed=False)
Outcome = Literal["helped", "did_not_help", "unclear", "unknown"]
# How a model compares with the base rate: clearly better, all but the same, neither, or clearly worse.
Learned = Literal["something", "nothing", "unclear", "worse"]
BASE_RATE = "base_rate"  # the method that ignores the inputs
ByMethod = dict[str, dict[str, Any]]


class Gain(BaseModel):
    """By how much a method's NLL is below the cheap baseline's, with its 95% interval."""

    method: str
    gain: float
    interval: tuple[float, float] | None


class Verdict(BaseModel):
    """Whether SWAG helped. There is only a sentence if some predictions aren't finite."""

    sentence: str
    brief: str | None = None  # its gist
    learned: Learned | None = None
    outcome: Outcome | None = None
    cheap_baseline: str | None = None
    annealed_baseline: bool = False
    best: Gain | None = None
    default: Gain | None = None
    swag: Gain | None = None  # that of the network alone, if the default has trees
    over_rival: Gain | None = None  # the default method's over that one, which is no network
    corrupted: Gain | None = None  # SWAG's on corrupted test examples
    allowance: float = 0  # added to the default's NLL, for what was chosen on the same examples


class Losses(BaseModel):
    """The default method's NLL of each example, for `compare`."""

    examples: str  # a tag, which is equal for the same examples
    file: File


class DataFigures(BaseModel):
    """What was scored."""

    examples: dict[str, int]  # by split
    corrupted: int = 0  # versions of test examples
    classes: list[str] | None
    positive: str | None = None  # of two classes, the one that precision and recall are about


class PosteriorFigures(BaseModel):
    """The posterior's size."""

    weights: int
    collections: list[int]  # of each chain
    rank: int


class Unfamiliar(BaseModel):
    """How unfamiliar the judged split's examples are. Of a large split it is a sample."""

    share: float  # that is `unfamiliar`
    weights: dict[str, float]  # of the scores
    examples: list[dict[str, Any]]  # the least familiar
    ood: dict[str, float] | None  # the same share of out-of-domain examples, and AUROCs


class Results(BaseModel):
    """An evaluation. A metric that isn't finite is stored as null."""

    test: ByMethod
    validation: ByMethod
    error: ByMethod = {}
    fitted: ByMethod
    cost: ByMethod
    conformal: ByMethod
    conformal_by_class: ByMethod = {}
    by_category: ByMethod = {}  # of a table, by `column = value`
    pit: ByMethod = {}  # for regression, where in their predictions the targets lie
    # Of the default method: how often each `truth` (row) got each `prediction`. They are classes, or bins' edges.
    predicted: ByMethod = {}
    ood: ByMethod
    shift: dict[str, ByMethod]  # by the size of the noise
    # The metrics and the coverage on corrupted test examples: of `all`, `by_strength` and `by_corruption`.
    corrupted: ByMethod = {}
    reliability: ByMethod
    risk_coverage: ByMethod = {}
    curves: dict[str, dict[str, list[dict[str, Any]]]]  # by setting, and then by method
    default_method: str
    out_of_fold: bool = False  # `validation` is all examples, each predicted by one chain
    kept_epochs: tuple[int, int] | None = None  # the window that stopping chose
    verdict: Verdict
    losses: Losses | None = None
    failures: dict[str, str] = {}  # why a method has no results
    reliability_axes: tuple[str, str]
    data: DataFigures
    posterior: PosteriorFigures
    settings: dict[str, Any]
    diagnostics: dict[str, Any]
    warnings: list[str]
    advice: list[str] = []
    # These are there only if they were asked for, or the data allows them.
    geometry: list[dict[str, Any]] = []
    examples: list[dict[str, str]] = []
    predictions: list[dict[str, Any]] = []
    unfamiliar: Unfamiliar | None = None
    importance: dict[str, float] = {}  # the rise in held-out NLL when a table's column is shuffled
    new_data: dict[str, Any] | None = None

    @property
    def split(self) -> str:
        """The split that the verdict rests on."""
        return "test" if self.test else "validation"

    @property
    def split_name(self) -> str:
        return "out-of-fold" if self.out_of_fold and not self.test else self.split

    @property
    def scores(self) -> ByMethod:
        """The metrics on that split."""
        return self.test or self.validation

    @property
    def health(self) -> dict[str, Any]:
        """The diagnostics that are single numbers."""
        return {key: value for key, value in self.diagnostics.items() if key != "spectrum"}

    def as_stored(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT.version,
            **without_nan(self.model_dump(exclude_unset=True)),
        }
