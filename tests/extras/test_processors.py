"""A backbone gets the pixels and the pooling of its own makers, or is refused."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from swag_dist import SwagError
from swag_dist.automl.backbones.encoder import Encoder, fetch_backbone
from swag_dist.automl.text.kind import _encoder_positions
from swag_dist.core.store.location import Location
from swag_dist.training.data.kinds.images.files import to_array
from tests.extras.test_encoders import BERT

pytestmark = pytest.mark.extras
VIT, SQUARE = BERT | {"image_size": 32, "patch_size": 8}, {"size": {"height": 32, "width": 32}}


def opened(tmp_path, *parts, for_images=True):
    for part in parts:
        part.save_pretrained(tmp_path / "model")
    backbone = fetch_backbone(
        str(tmp_path / "model"), Location.of(tmp_path / "w"), for_images=for_images
    )
    (encoder := Encoder(backbone).eval()).load(Location.of(tmp_path / "w"))
    return encoder.requires_grad_(False)


@pytest.mark.parametrize("kind", ["mae", "segformer", "siglip", "convnext"])
def test_an_image_model_gets_its_processor_s_pixels_and_gives_steady_features(tmp_path, kind):
    import transformers as hub

    stages = {"depths": [1] * 4, "hidden_sizes": [8, 8, 8, 16]}
    model, processor = {
        "mae": lambda: (hub.ViTMAEModel(hub.ViTMAEConfig(**VIT)), hub.ViTImageProcessor(**SQUARE)),
        "segformer": lambda: (
            hub.SegformerModel(hub.SegformerConfig(**stages, num_attention_heads=[1] * 4)),
            hub.SegformerImageProcessor(size={"height": 64, "width": 64}),
        ),
        "siglip": lambda: (
            hub.SiglipVisionModel(hub.SiglipVisionConfig(**VIT)),
            hub.SiglipImageProcessor(**SQUARE),
        ),
        "convnext": lambda: (
            hub.ConvNextModel(hub.ConvNextConfig(**stages)),
            hub.ConvNextImageProcessor(size={"shortest_edge": 56}),
        ),
    }[kind]()
    encoder, photo = (
        opened(tmp_path, model, processor),
        Image.radial_gradient("L").resize((160, 90)).convert("RGB"),
    )
    picture, theirs = (
        encoder.backbone.picture,
        processor(photo, return_tensors="pt")["pixel_values"],
    )
    ours = to_array(photo, theirs.shape[1:], None, picture.center_crop).T / 255
    assert np.abs((ours - picture.mean) / picture.std - theirs[0].numpy().T).mean() < 0.03
    assert encoder(theirs).shape == (1, 16)
    torch.testing.assert_close(encoder(theirs), encoder(theirs))


def test_a_processor_that_swaps_the_channels_is_refused(tmp_path):
    import transformers as hub

    with pytest.raises(SwagError, match="prepares its images in another way"):
        opened(
            tmp_path,
            hub.ViTModel(hub.ViTConfig(**VIT)),
            hub.MobileViTImageProcessor(crop_size=32, size=36),
        )


def test_a_sentence_encoder_is_pooled_as_it_declares_and_a_t5_encoder_is_refused(tmp_path):
    import transformers as hub

    (tmp_path / "model/1_Pooling").mkdir(parents=True)
    (tmp_path / "model/1_Pooling/config.json").write_text(
        json.dumps({"pooling_mode_cls_token": True})
    )
    model, ids = hub.BertModel(hub.BertConfig(**BERT)).eval(), torch.tensor([[1, 2, 3]])
    features = opened(tmp_path, model, for_images=False)(
        input_ids=ids, attention_mask=torch.ones_like(ids)
    )
    torch.testing.assert_close(features, model(ids).last_hidden_state[:, 0])
    t5 = hub.T5EncoderModel(
        hub.T5Config(vocab_size=16, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )
    with pytest.raises(SwagError, match="decoder"):
        _encoder_positions("t5", t5.config, None)
