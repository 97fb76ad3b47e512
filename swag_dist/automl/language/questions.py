"""Scores a language model on labelled multiple-choice questions, and can calibrate its confidence on them.

Each method first gives its probabilities of the choices, as `predict` does. They are then scored as a classification.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from swag_dist.automl.language.kind import ANSWER, CHOICES, Language
from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.store.predictor import MethodRecord
from swag_dist.errors import UsageError
from swag_dist.inference.calibration.temperature import Temperature, fit_temperature
from swag_dist.inference.ensembles.scorer import Block, Scorer, SelfAveraging
from swag_dist.inference.evaluation.advice import IN_A_JOB
from swag_dist.inference.evaluation.coverage import check_calibration
from swag_dist.inference.evaluation.labelled_files import random_halves
from swag_dist.inference.evaluation.new_data import write_predictor_with
from swag_dist.inference.evaluation.results import MethodResult, write_results
from swag_dist.inference.evaluation.scoring import MethodScoring
from swag_dist.inference.methods.context import split_scorer
from swag_dist.inference.prediction.predictor import Predictor
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.keys import tag
from swag_dist.redaction import redact
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.data.batch import Batch, chosen_rows
from swag_dist.training.data.examples import Examples, join, rebatch
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.tasks.classification import Classification, with_entropy

_QUESTIONS_AT_ONCE = 512


def right_choices(labels: Sequence[str], choices: Sequence[Sequence[str]]) -> list[int]:
    """Return the position of each question's right choice.

    A label is that choice's text, its position from 0, or its letter. All labels must be of one of these kinds.
    """
    labels = [label.strip() for label in labels]
    ways: dict[str, Callable[[Sequence[str]], list[str]]] = {
        "texts": lambda listed: [choice.strip().casefold() for choice in listed],
        "positions from 0": lambda listed: [str(index) for index in range(len(listed))],
        "letters": lambda listed: list(ascii_lowercase[: len(listed)]),
    }
    readings, first_misfits = {}, []
    for name, names_of in ways.items():
        pairs = [
            (names_of(listed), label.casefold())
            for label, listed in zip(labels, choices, strict=True)
        ]
        if misfits := [row for row, (names, label) in enumerate(pairs) if label not in names]:
            first_misfits.append(misfits[0])
        else:
            readings[name] = [names.index(label) for names, label in pairs]
    if not readings:
        row = max(first_misfits)
        raise UsageError(
            f"Row {row + 1} of the input, counted from 1, has the label {labels[row]!r}. Each label should be the "
            "right choice's text, its position from 0, or its letter."
        )
    if len({tuple(reading) for reading in readings.values()}) > 1:
        raise UsageError(
            f"The labels could be the choices' {' or '.join(readings)}. Write them in a way that can't be both."
        )
    return next(iter(readings.values()))


@dataclass(frozen=True)
class _Questions:
    """Some questions as a `Split`. An example's input is its row in the file."""

    rows: Tensor
    answers: Tensor  # of all rows
    metadata: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @property
    def examples(self) -> int:
        return len(self.rows)

    @property
    def identity(self) -> list[Any]:
        return [tag(self.rows.tolist(), self.answers.tolist())]

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        yield {"x": self.rows[start:stop], "y": self.answers[self.rows[start:stop]]}

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        return lambda: chosen_rows(self.batches(0, self.examples), chosen)


class _Answers(SelfAveraging):
    """A method's probabilities of the choices (questions, choices), as an ensemble that looks them up."""

    def __init__(self, probabilities: Tensor, passes: int) -> None:
        super().__init__(nn.Embedding.from_pretrained(probabilities), passes, Axis())
        self._statistics = with_entropy(probabilities)

    def average(self, scorer: Scorer, block: Block) -> Tensor:
        return torch.cat([self._statistics[batch["x"]] for batch in block])


def _answers_of(run: StoredModel, method: str, questions: Examples, width: int) -> _Answers:
    predictor = Predictor(
        run.folder.root.uri, method=method, trust_code=True, device=run.preprocess.device
    )
    frames = map(predictor.predict_block, rebatch([questions], _QUESTIONS_AT_ONCE))
    listed = [json.loads(text) for frame in frames for text in frame["probabilities"]]
    padded = [chances + [0.0] * (width - len(chances)) for chances in listed]
    return _Answers(torch.tensor(padded, dtype=torch.float64), predictor.forward_passes)


def _halves(answers: Tensor, seed: int | None) -> dict[str, _Questions]:
    if seed is None:
        return {"test": _Questions(torch.arange(len(answers)), answers)}
    if len(answers) < 2:
        raise UsageError("--recalibrate needs more than one question.")
    halves = random_halves(len(answers), seed)
    return {name: _Questions(torch.from_numpy(rows), answers) for name, rows in halves.items()}


def score_questions(
    run: StoredModel,
    settings: EvaluateConfig,
    source: str,
    halving_seed: int | None,
    announce: Callable[[str], None],
) -> None:
    """Write an evaluation on the questions in `source` to the run's pending folder.

    With a seed, a random half of them fits each method's `choice_temperature`, and the other half is scored.
    """
    questions = join(list(Language.expect(run.spec, "A question").read_questions(Path(source))))
    choices = [json.loads(listed) for listed in questions[CHOICES]]
    data = _halves(torch.tensor(right_choices(questions[ANSWER].tolist(), choices)), halving_seed)
    before, default = run.folder.read_results(), run.record.default
    width = max(
        3, *map(len, choices)
    )  # two classes would get precision and recall, which mean nothing for choices
    task = Classification(Arrays(inputs={}, classes=[f"choice {index}" for index in range(width)]))
    settings = settings.model_copy(update={"conformal_level": None})
    splits = split_scorer(task, nn.Embedding(len(choices), width), data, settings)
    results, losses, records = {}, {}, dict[str, MethodRecord]()
    for name, record in run.record.methods.items():
        announce(f"evaluating {name}")
        answers, temperature = _answers_of(run, name, questions, width), 1.0
        if halving_seed is not None:
            temperature = fit_temperature(task, *splits.fitting_examples(answers)).temperature
        scored = MethodScoring(
            splits, settings, answers, Temperature(temperature), guarantees=False
        ).run()
        records[name] = record.model_copy(
            update={"choice_temperature": record.choice_temperature * temperature}
        )
        entries = scored.entries | {"cost": before.cost[name] | scored.entries["cost"]}
        entries["fitted"] = before.fitted.get(name, {}) | {
            "choice_temperature": records[name].choice_temperature
        }
        results[name] = MethodResult(
            metrics=scored.metrics, entries=entries, predictor=records[name]
        )
        losses[name] = scored.losses
        if name == default:
            sample = splits.sample(answers)
            check = check_calibration(name, task, sample.statistics, sample.targets, None, None, 0)
    if halving_seed is not None:
        check["sentence"] += (
            " Its confidence in a choice is now calibrated on one half, and scored on the other."
        )
    elif check["outcome"] not in ("calibrated", "unknown"):
        check["sentence"] += " Add --recalibrate to fit the confidence in a choice."
    write_predictor_with(run, records)
    write_results(
        run.folder.pending,
        splits,
        settings,
        results,
        losses,
        default=default,
        sizes={name: split.examples for name, split in data.items()},
        remedies=IN_A_JOB,
        chosen_by=before.validation,
        advice=[],
        failures={},
        posterior=before.posterior,
        diagnostics=before.diagnostics,
        new_data=check | {"recalibrated": halving_seed is not None, "source": redact(source)},
    )
