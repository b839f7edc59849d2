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
