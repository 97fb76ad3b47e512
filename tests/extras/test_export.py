"""ONNX graphs against `Predictor`, on other examples than the command checks with."""

import json

import numpy as np
import pandas as pd
import pytest

from swag_dist import Predictor, SwagError
from tests.support.runs import CNN, ROOT, command, houses, image_arrays, small

pytestmark = pytest.mark.extras
QUICK = ["swag.chains=2", "train.epochs=6", "evaluate.num_samples=4", "tracking.enabled=false"]


def agree(run, inputs, given, *more, **options):
    import onnx
    import onnxruntime

    from swag_dist.service.serving.export import as_columns

    command("export", run, "--out", file := run.parent / "model.onnx", *more)
    onnx.checker.check_model(file)
    session, predictor = onnxruntime.InferenceSession(file), Predictor(run, **options)
    outputs = zip(session.get_outputs(), session.run(None, given), strict=True)
    frame = pd.DataFrame(
        as_columns({output.name: values for output, values in outputs}, predictor.spec)
    )
    expected = predictor.predict(inputs)
    assert {name for name in expected if name not in frame and "unfamiliar" not in name} == set()
    pd.testing.assert_frame_equal(
        frame, expected[frame.columns], rtol=1e-4, atol=1e-4, check_dtype=False
    )
    return session, frame


@pytest.mark.parametrize("target", ["price", "city"])
def test_a_table_with_gaps_categories_and_dates(tmp_path, target):
    def table(count, seed):
        generator, rows = np.random.default_rng(seed), houses(count, seed).drop(columns="id")
        rows["kind"] = generator.choice(["Flat", "House", ""], count)
        rows["day"] = np.datetime64("2022-01-01") + generator.integers(800, size=count)
        return rows.assign(area=rows.area.mask(generator.random(count) < 0.1))

    table(300, 0).to_csv(tmp_path / "t.csv", index=False)
    command("fit", tmp_path / "t.csv", "--target", target, f"run.storage={tmp_path}", *QUICK)
    new = table(50, 1).drop(columns=target)
    new.loc[:2, "kind"], new.loc[3, "area"] = ["Castle", "FLAT", "NA"], 1e4
    given = {name: new[name].to_numpy(object if name in ("kind", "city") else None) for name in new}
    given["day"] = given["day"].astype("datetime64[D]").astype(float)
    session, frame = agree(tmp_path / "t", new, given, "--method", "multiswag", method="multiswag")
    assert (
        frame.unseen[:4].tolist() == [True, False, False, True]
        and frame.model_uncertainty.min() > 0
    )
    if target == "city":
        assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [
            "Köln",
            "Oslo",
        ]


def test_images_with_batchnorm_and_what_is_refused(images, tmp_path):
    changes = {"evaluate.max_passes": 3}
    (tmp_path / "c.yaml").write_text(small(images, tmp_path, CNN | changes).model_dump_json())
    command("train", tmp_path / "c.yaml", "--no-ray")
    x = image_arrays(40, 4)[0]
    agree(tmp_path / "run", x, {"x": x})
    (tmp_path / "mine.onnx").write_text("another model")
    for run, more, words in (
        (tmp_path / "run", ["--method", "swag_cascade"], "swag_cascade can't be exported"),
        (ROOT / "tests/formats/v2/kinds/scenes", [], "segmentation can't be exported"),
        (tmp_path / "run", ["--out", tmp_path / "mine.onnx"], "isn't an earlier export"),
    ):
        with pytest.raises(SwagError, match=words):
            command("export", run, "--out", tmp_path / "no.onnx", *more)
    assert not (tmp_path / "no.onnx").exists()


def test_text_on_a_pretrained_encoder(tmp_path):
    from transformers import AutoTokenizer

    from swag_dist.automl.text.kind import DEFAULT_BACKBONE

    words = {"good": ["fine", "great", "lovely"], "bad": ["awful", "poor", "broken"]}
    rows = [
        (f"number {i} was {choices[i % 3]}", label)
        for i in range(40)
        for label, choices in words.items()
    ]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(tmp_path / "t.csv", index=False)
    command(
        "fit",
        tmp_path / "t.csv",
        "--text",
        "text",
        "--target",
        "label",
        f"run.storage={tmp_path}",
        *QUICK,
    )
    texts = ["It was great.", "Not what I had hoped for, " * 20, "?"]
    tokens = AutoTokenizer.from_pretrained(DEFAULT_BACKBONE)(
        texts, padding=True, return_tensors="np"
    )
    agree(tmp_path / "t", texts, {name: tokens[name] for name in ("input_ids", "attention_mask")})
