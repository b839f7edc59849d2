"""Our count of an image's tokens, against the processors that vLLM runs."""

import json
import random

import numpy as np
import pytest

from experiments.tiny_model import write_tiny_model
from scheduling.catalog.served_models import register_model
from scheduling.catalog.sources import ModelSnapshot
from scheduling.prompts.vision import Bounded, vision_of
from tests.images import image_line, picture

RNG = random.Random(0)
SIZES = [(1, 1), (64, 64), (640, 480), (2000, 100), (1275, 1650), (8000, 6000), (3, 9000)]
SIZES += [(int(2 ** RNG.uniform(3, 13)), int(2 ** RNG.uniform(3, 13))) for _ in range(2000)]
SEES = {"vision_config": {"patch_size": 14}}
SMOL = {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}}
QWEN_2 = {"min_pixels": 3136, "max_pixels": 12845056}
QWEN_3 = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}


def rule(config, processor=None):
    return vision_of(SEES | config, processor or {}, count=lambda text: 1)


def smol():
    return rule({"model_type": "idefics3"}, SMOL | {"image_seq_len": 64})


def qwen(settings):
    return rule({}, {"image_processor_type": "Qwen2VLImageProcessorFast"} | settings)


def test_counts_that_were_measured_or_published():
    assert [smol().tokens(*size) for size in [(64, 64), (640, 480), (1500, 90)]] == [1127, 862, 332]
    assert [qwen(QWEN_2).tokens(*size) for size in [(1, 1), (640, 480)]] == [4, 23 * 17]
    assert rule({"model_type": "gemma3"}).tokens(640, 480) == 260
    clip = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14}
    assert rule({"model_type": "llava", "vision_config": clip}).tokens(640, 480) == 576


def test_a_model_is_blind_unless_its_files_say_otherwise_and_else_gets_a_bound():
    assert vision_of({"model_type": "llama"}, {}, len) is None
    assert isinstance(rule({"model_type": "new"}), Bounded)
    assert isinstance(rule({"model_type": "idefics3"}, {"size": "large"}), Bounded)


def test_a_bound_holds_no_more_than_the_context_and_refuses_nothing_that_may_fit(
    harness, customer, tmp_path
):
    register_model(str(write_tiny_model(tmp_path, **SEES)), name="seeing")
    job = harness.submit(customer, [image_line("a", picture(), picture("blue"))])
    assert (job.open_requests, job.open_input_tokens) == (1, 2048 - 10)


def test_an_image_processors_template_comes_first_except_with_tools():
    texts = {
        "tokenizer_config.json": json.dumps({"chat_template": "text"}),
        "chat_template.json": json.dumps({"chat_template": "images"}),
        "preprocessor_config.json": "{}",
    }
    assert ModelSnapshot("", "", texts).chat_templates == {"default": "images", "tool_use": "text"}


@pytest.mark.slow
def test_tiles_equal_transformers_and_scaling_an_image_does_not_change_them():
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    ours, theirs = smol(), Idefics3ImageProcessorPil(**SMOL)
    for width, height in SIZES:
        tiles, rows, _ = theirs.get_number_of_image_patches(height, width)
        assert ours.tokens(width, height) == tiles * 66 + rows + 1
        assert ours.tokens(*ours.fit(width, height)) == ours.tokens(width, height)


@pytest.mark.slow
@pytest.mark.parametrize("processor", [QWEN_2, QWEN_3, {"min_pixels": 3136, "max_pixels": 200704}])
def test_patches_equal_transformers(processor):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    ours, theirs = qwen(processor), Qwen2VLImageProcessorPil(**processor)
    for width, height in (ours.fit(*size) for size in SIZES):
        assert 4 * ours.tokens(width, height) == theirs.get_number_of_image_patches(
            height, width, {}
        )


@pytest.mark.slow
def test_rows_equal_transformers():
    from transformers.models.pixtral.image_processing_pil_pixtral import (
        get_resize_output_image_size,
    )

    encoder = {"model_type": "pixtral", "image_size": 1540, "patch_size": 14}
    ours = rule({"vision_config": encoder, "spatial_merge_size": 2})
    for width, height in (ours.fit(*size) for size in SIZES):
        image = np.broadcast_to(0, (3, height, width))
        tall, wide = get_resize_output_image_size(image, 1540, 28, "channels_first")
        assert ours.tokens(width, height) == (wide // 28 + 1) * (tall // 28)
