"""A model with no weights, so that a drill needs no model hub."""

import json
from pathlib import Path

NAME = "tiny"


def write_tiny_model(
    folder: Path, chat_template: str = "{{ messages[-1].content }}", **config: object
) -> Path:
    """Its tokenizer gives one token for each byte. `config` goes into its config.json."""
    vocabulary = {chr(code): code - 33 for code in range(33, 127)}
    # A byte-level tokenizer must know all 256 bytes; it spells the others from U+0100 up.
    others = [*range(161, 173), *range(174, 324)]
    vocabulary |= {chr(code): number for number, code in enumerate(others, len(vocabulary))}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    files = {
        "config.json": {"max_position_embeddings": 2048} | config,
        "tokenizer_config.json": {"chat_template": chat_template},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_tiny_vision_model(folder: Path) -> Path:
    """It counts an image as Qwen2-VL does: a token for each 28 pixels squared, up to 1,280."""
    template = (
        "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
        "{{ '@' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
    )
    config = {"vision_config": {"patch_size": 14}, "max_position_embeddings": 8192}
    write_tiny_model(folder, template, **config)
    pixels = {"min_pixels": 4 * 28**2, "max_pixels": 1280 * 28**2}
    processor = {"image_processor_type": "Qwen2VLImageProcessor", **pixels}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder
