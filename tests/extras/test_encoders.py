"""Any Hugging Face encoder trains, or is refused in words before any work."""

import numpy as np
import pandas as pd
import pytest

from swag_dist import SwagError
from swag_dist.core.store.location import Location
from swag_dist.training.data.index import Dataset
from tests.support.runs import command, complete, small

pytestmark = pytest.mark.extras

WORDS = ["good", "bad", "fine", "poor", "film", "meal"]
BERT = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def packed(folder, kind, settings):
    import tokenizers
    import transformers

    vocabulary = {word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>").save_pretrained(
        folder / "m"
    )
    config = transformers.AutoConfig.for_model(kind, vocab_size=16, pad_token_id=1, **settings)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "m")
    generator = np.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS, 40 if row % 10 else 3)) for row in range(60)]
    pd.DataFrame({"text": texts, "label": ["no", "yes"] * 30}).to_csv(folder / "t.csv", index=False)
    command(
        "pack",
        folder / "t.csv",
        "--text",
        "text",
        "--target",
        "label",
        "--tokenizer",
        folder / "m",
        "--out",
        folder / "p",
    )
    return folder / "p"


@pytest.mark.parametrize(
    ("kind", "settings", "tokens"),
    [
        ("xlnet", {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}, 512),
        ("roberta", BERT | {"max_position_embeddings": 34}, 32),
        ("mpnet", BERT | {"max_position_embeddings": 34}, 32),
        ("albert", BERT | {"max_position_embeddings": 34}, 34),
    ],
)
def test_an_encoder_trains_on_texts_that_are_cut_at_its_own_limit(tmp_path, kind, settings, tokens):
    data = packed(tmp_path, kind, settings)
    assert Dataset.open(Location.of(data)).spec.text.max_tokens == tokens
    results = complete(
        small(data, tmp_path, {"model.name": "text", "model.args": {}, "train.batch_size": 8})
    )
    assert results["test"]["swag"]["nll"] > 0


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("t5", {"d_model": 16, "num_layers": 1, "num_heads": 2, "d_ff": 16}, "has a decoder"),
        ("bert", BERT | {"quantization_config": {"quant_method": "fp8"}}, "has quantised weights"),
    ],
)
def test_what_would_not_train_is_refused_by_pack(tmp_path, kind, settings, message):
    with pytest.raises(SwagError, match=message):
        packed(tmp_path, kind, settings)
