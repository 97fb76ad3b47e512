import pytest

from swag_dist import SwagError
from swag_dist.redaction import redact_tree
from swag_dist.service.sweeps.space import Space
from swag_dist.training.config.load import validate
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.models.build import build_model
from swag_dist.training.tasks.regression import Regression

SECRET = "FAKE7SECRET"


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {name: SECRET}
            for name in ("github_token", "sasToken", "private_key", "wandb_key", "db_pwd")
        ),
        {"credentials": {"user": "me", "value": SECRET}},
        {"auth": ["me", SECRET]},
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"headers": [f"Authorization: Bearer {SECRET}"]},
        {"anything": f"hf_{SECRET * 3}"},
        {"store": f"AccountName=a;AccountKey={SECRET};Suffix=b"},
        *(
            {"url": f"https://example.invalid/w?a=1&{name}={SECRET}"}
            for name in (
                "X-Amz-Signature",
                "X-Amz-Credential",
                "X-Amz-Security-Token",
                "X-Goog-Signature",
                "Signature",
                "sig",
                "AWSAccessKeyId",
            )
        ),
    ],
    ids=str,
)
def test_a_secret_is_hidden(settings):
    assert SECRET not in str(redact_tree(settings))


def test_what_only_sounds_like_one_is_kept_as_the_model_needs_it():
    settings = {
        "pad_token": "<|endoftext|>",
        "image_token": "<image_start>",
        "pooling_token": "cls",
        "class_token": True,
        "use_auth_token": True,
        "max_tokens": 512,
        "input_key": "pixel_values",
        "feature_key": "layer4.conv2",
        "tokenizer": "bert-base-uncased",
        "url": "s3://bucket/runs?region=us-east-1&scheme=http",
    }
    assert redact_tree(settings) == settings


def failing(api_key):
    raise ValueError(f"{api_key} was refused")


def test_a_secret_that_a_model_raises_is_hidden():
    config = validate(
        {
            "data": {"source": "x"},
            "model": {"name": f"{__name__}:failing", "args": {"api_key": "FAKE8SECRET"}},
        }
    )
    task = Regression(Arrays(inputs={"x": Field(dtype="float64", shape=[1])}))
    with pytest.raises(SwagError, match=r"ValueError: \*\*\* was refused"):
        build_model(config.model, task, 0)


def test_a_sweep_does_not_vary_a_secret():
    config = validate(
        {"data": {"source": "x"}, "sweep": {"space": {"model.args.api_key": [SECRET]}}}
    )
    with pytest.raises(SwagError, match="holds a password or key"):
        Space(config)
