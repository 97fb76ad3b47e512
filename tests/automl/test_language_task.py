"""The condensed statistics of a language model, against whole distributions in float64."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from swag_dist import SwagError
from swag_dist.automl.language import corpus
from swag_dist.automl.language.kind import CHOICES, Language, _windows
from swag_dist.automl.text.tokens import TextInput
from swag_dist.core.distributed.mesh import Axis
from swag_dist.inference.ensembles.ensemble import TrainedNetworks
from swag_dist.inference.ensembles.scorer import Block, Scorer
from swag_dist.training.data.inputs import read_inputs
from swag_dist.training.data.options import InputOptions
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.tasks.language_model import LanguageModel
from swag_dist.training.tasks.metrics import calibration_bins

WORDS, LENGTH = 5000, 6
TEXT = TextInput(column="t", name="m", tokenizer="", config={}, max_tokens=9)
FIELD = Field(dtype="int32", shape=[LENGTH])
TASK = LanguageModel(
    Language(vocabulary=WORDS, inputs={"input_ids": FIELD}, target_shape=[LENGTH], text=TEXT)
)


class Table(nn.Embedding):
    def forward(self, input_ids):
        return super().forward(input_ids)


def case(spread, examples=9):
    generator = torch.Generator().manual_seed(0)
    shared = spread * torch.randn(20, WORDS, generator=generator)
    tables = [shared + torch.randn(20, WORDS, generator=generator) / 2 for _ in range(3)]
    x = torch.randint(20, (examples, LENGTH), generator=generator)
    y = torch.multinomial(shared[x.flatten()].softmax(1), 1, generator=generator).view(x.shape)
    y[1, 3:], y[2, :2] = -1, -1
    ensemble = TrainedNetworks(
        Table(20, WORDS), [{"weight": weight}.copy for weight in tables], Axis()
    )
    return ensemble, {"input_ids": x, "y": y}, torch.stack(tables).double()[:, x].softmax(3)


def entropy(probabilities):
    return torch.special.entr(probabilities).sum(-1)


@pytest.mark.parametrize("spread", [0.5, 3, 8])
@pytest.mark.parametrize(
    ("temperature", "tolerance"), [(1, 1e-4), (0.7, 5e-3), (1.1, 2e-4), (1.5, 5e-3)]
)
def test_nll_calibration_and_uncertainty_are_those_of_the_whole_average(
    spread, temperature, tolerance
):
    ensemble, batch, members = case(spread)
    (averaged,) = Scorer(TASK).average(ensemble, [Block(lambda: [batch])])
    tempered, y = TASK.temper(averaged, temperature), batch["y"]
    whole, scored = (members.mean(0).log() / temperature).softmax(2), y >= 0
    losses = -whole.gather(2, y.clamp_min(0)[..., None])[..., 0].log() * scored
    assert torch.allclose(TASK.nll(tempered, y), losses.sum(1) / scored.sum(1), atol=tolerance)

    metrics, (confidence, predicted) = TASK.metrics(tempered, y), whole[scored].max(1)
    share, stated, observed = calibration_bins(confidence, predicted == y[scored], equal_mass=False)
    assert metrics["perplexity"] == pytest.approx(float(losses[scored].mean().exp()), rel=tolerance)
    assert metrics["accuracy"] == float((predicted == y[scored]).double().mean())
    assert metrics["ece"] == pytest.approx(
        float((share * (stated - observed).abs()).sum()), abs=tolerance
    )

    data, model = TASK.uncertainty(tempered)
    assert torch.allclose(
        data + model,
        (entropy(whole) * scored).sum(1) / scored.sum(1),
        atol=1e-4 if temperature == 1 else 0.02,
    )
    if temperature == 1:
        assert torch.allclose(
            data, (entropy(members).mean(0) * scored).sum(1) / scored.sum(1), atol=1e-4
        )


def test_the_budget_bounds_the_distributions_that_are_held_and_changes_no_result(monkeypatch):
    ensemble, batch, _ = case(3, examples=40)
    expected, curve, passes, held = (
        Scorer(TASK).average(ensemble, [Block(lambda: [batch])]),
        {},
        [],
        [],
    )
    ensemble.model.register_forward_hook(lambda _, inputs, logits: passes.append(len(logits)))
    load = ensemble.load
    monkeypatch.setattr(
        ensemble, "load", lambda *a: (held.append(sum(passes)), passes.clear(), load(*a))
    )
    scorer = Scorer(TASK, memory_bytes=16 * TASK.wide_bytes)
    averaged = scorer.average(ensemble, [Block(lambda: [batch])], [1, 3], curve.__setitem__)
    assert max(passes) == 2 and max(held) == 8
    assert torch.allclose(averaged[0], expected[0], atol=1e-5) and torch.equal(
        curve[3], averaged[0]
    )
    ensemble.load([0], None)
    assert torch.allclose(curve[1], scorer.predict(ensemble.model, batch), atol=1e-5)


@given(st.integers(2, 60), st.integers(1, 59), st.integers(2, 12))
def test_windows_score_each_token_once_after_its_own_context(count, first, length):
    first = min(first, count - 1)
    windows = np.stack(list(_windows(list(range(count)), first, length)))
    inputs, targets = windows[:, 0], windows[:, 1]
    assert targets[targets >= 0].tolist() == list(range(first, count))
    for row, position in np.argwhere(targets >= 0):
        target, context = targets[row, position], inputs[row, : position + 1]
        assert context.tolist() == list(range(target - len(context), target))
        assert len(context) >= min(target, length // 2)


def choices_of(inputs):
    (block,) = read_inputs(inputs, TASK.spec, InputOptions(), 100)
    return [json.loads(listed) for listed in block[CHOICES]]


def test_choices_are_read_as_they_were_written(tmp_path):
    rows = [
        {"t": "a", "choices": ["1969-07-20", "2001-01-01"], "meta": choice} for choice in (1, "x")
    ]
    (tmp_path / "rows.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    assert choices_of(tmp_path / "rows.jsonl") == [["1969-07-20", "2001-01-01"]] * 2
    frame = pd.DataFrame(
        {
            "t": "a",
            "choice_1": [1, 1],
            "choice_2": [2, None],
            "choice_3": [None, 3],
            "choice_index": 0,
        }
    )
    assert choices_of(frame) == [["1", "2"], ["1", "", "3"]]  # a gap is refused when it is scored
    with pytest.raises(SwagError, match="name them choice_a"):
        choices_of([{"t": "a", "choice_yes": "yes", "choice_no": "no"}])


def test_lines_keep_their_numbers_and_hidden_folders_are_not_packed(tmp_path):
    (tmp_path / ".copies").mkdir()
    for name in ("a.txt", ".copies/a.txt"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbfone\r\n\r\n three\r\n")
    (block,) = TASK.spec.read_path(tmp_path / "a.txt", InputOptions())
    assert (list(block["copied:line"]), list(block["input:text"])) == ([1, 3], ["one", " three"])
    assert corpus.text_files(tmp_path) == [tmp_path / "a.txt"]
