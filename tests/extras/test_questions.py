"""`evaluate --data` on labelled multiple-choice questions, and the export of a packed language model."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from swag_dist import Predictor, SwagError
from tests.extras.test_language_model import FACTS, SETTINGS, TEXT, hub, pack  # noqa: F401
from tests.support.runs import command, results_of

pytestmark = pytest.mark.extras


def trained(hub, folder, *settings):  # noqa: F811
    (folder / "facts.txt").write_text(TEXT)
    pack(folder / "facts.txt", hub / "gpt2", folder / "packed", "--random-split")
    where = [f"data.source={folder / 'packed'}", f"run.storage={folder}", "tracking.enabled=false"]
    command("train", "language-model", *SETTINGS, *where, *settings, "--no-ray")
    return folder / "language-model"


@pytest.fixture(scope="module")
def run(hub, tmp_path_factory):  # noqa: F811
    return trained(hub, tmp_path_factory.mktemp("facts"), "model.args.lora_rank=0")


def questions(count=400):
    """The model knows the facts, but three in ten of the labels are drawn at random."""
    generator, rows = np.random.default_rng(0), []
    for thing in generator.choice(list(FACTS), count):
        others = [colour for colour in FACTS.values() if colour != FACTS[thing]]
        choices = generator.permutation(
            [FACTS[thing], *others[: generator.integers(1, 4)]]
        ).tolist()
        label = (
            choices.index(FACTS[thing])
            if generator.random() > 0.3
            else generator.integers(len(choices))
        )
        rows.append({"text": f"the {thing} is", "choices": choices, "label": int(label)})
    return pd.DataFrame(rows)


def scored(run, table, file, *flags):
    file.write_text(
        table.to_csv(index=False)
        if file.suffix == ".csv"
        else table.to_json(orient="records", lines=True)
    )
    command("evaluate", run, "--data", file, *flags)
    return results_of(max((run / "evaluations").iterdir(), key=lambda folder: int(folder.name)))


def test_the_scores_are_those_of_predict_s_choices_however_the_labels_are_written(run, tmp_path):
    table = questions()
    frame, results = Predictor(run).predict(table), scored(run, table, tmp_path / "q.jsonl")
    scores = results["test"][results["default_method"]]
    chances = [
        json.loads(listed)[label]
        for listed, label in zip(frame.probabilities, table.label, strict=True)
    ]
    assert scores["accuracy"] == (frame.choice_index == table.label).mean() > 0.7
    assert scores["nll"] == pytest.approx(-np.log(chances).mean(), rel=1e-5)
    assert results["new_data"]["outcome"] == "overconfident"
    columns = [
        {f"choice_{'abcd'[i]}": choice for i, choice in enumerate(listed)}
        for listed in table.choices
    ]
    wide = pd.DataFrame(columns).assign(text=table.text)
    for labels in (
        ["ABCD"[label] for label in table.label],
        [row.choices[row.label] for row in table.itertuples()],
    ):
        again = scored(run, wide.assign(Answer=labels), tmp_path / "q.csv")
        assert again["test"][again["default_method"]] == pytest.approx(scores, rel=1e-5)


def test_recalibrating_changes_the_confidence_in_a_choice_and_nothing_else(run, tmp_path):
    table = questions()
    scored(run, table, tmp_path / "q.jsonl", "--recalibrate")
    newest = max((run / "evaluations").iterdir(), key=lambda folder: int(folder.name))
    before, after = (Predictor(folder).predict(table) for folder in (run, newest))
    accuracy = (after.choice_index == table.label).mean()
    assert abs(after.confidence.mean() - accuracy) < 0.06 < before.confidence.mean() - accuracy
    changed = ["confidence", "probabilities"]
    pd.testing.assert_frame_equal(before.drop(columns=changed), after.drop(columns=changed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.drop(columns="label"), "no column `label` or `answer`"),
        (lambda table: table.assign(label=table.label + 1), "its position from 0"),
        (
            lambda table: table.assign(choices=[["1", "0"]] * len(table), label=0),
            "could be the choices' texts or positions",
        ),
    ],
)
def test_labels_that_don_t_say_which_choice_is_right_are_refused(run, tmp_path, change, message):
    with pytest.raises(SwagError, match=message):
        scored(run, change(questions(40)), tmp_path / "q.jsonl")


@pytest.mark.parametrize("has_adapters", [False, True])
def test_transformers_or_peft_load_the_exported_folder(hub, run, tmp_path, has_adapters):  # noqa: F811
    import peft
    import transformers

    run = trained(hub, tmp_path) if has_adapters else run
    for _ in range(2):
        command("export", run, "--out", f"{tmp_path}/out/", "--draws", 1)
    kind = peft.AutoPeftModelForCausalLM if has_adapters else transformers.AutoModelForCausalLM
    ids = torch.tensor(
        [
            [
                0,
                *transformers.AutoTokenizer.from_pretrained(hub / "gpt2")(
                    "the sky is blue"
                ).input_ids,
            ]
        ]
    )
    mean, draw = (
        -kind.from_pretrained(tmp_path / name, dtype=torch.float32)
        .eval()(ids, labels=ids)
        .loss.item()
        for name in ("out", "out-draw-0")
    )
    expected = Predictor(run, method="swa").predict(["the sky is blue"]).log_likelihood[0] / 4
    assert mean == pytest.approx(expected, abs=1e-5) and draw != mean
