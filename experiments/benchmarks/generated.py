"""Generated one-layer models, on which vLLM ends requests at a GPU's rates even on a CPU.

They have no weights: vLLM draws random ones. They borrow real tokenizers, because tokenising is
much of the cost that these models are meant to show.
"""

from pathlib import Path

from experiments.tiny_model import NAME, write_tiny_model
from inferenceflow.stack.options import CPU_MODEL
from scheduling.catalog.sources import fetch_snapshot

ENGINE_ARGUMENTS = ("--load-format=dummy",)

_EMBEDDING_TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
_TOKENIZER_FIELDS = ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
_SIZES = {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
}


def is_generated(model_name: str | None) -> bool:
    """Whether `--model` asks for a generated model. A folder of the same name comes first."""
    return model_name == NAME and not Path(NAME).is_dir()


def write_chat_model(parent: Path) -> str:
    return _write(parent / NAME, CPU_MODEL, architectures=["LlamaForCausalLM"], model_type="llama")


def write_embedding_model(parent: Path) -> str:
    return _write(
        parent / f"{NAME}-embed",
        _EMBEDDING_TOKENIZER,
        architectures=["BertModel"],
        model_type="bert",
        max_position_embeddings=512,
    )


def _write(folder: Path, tokenizer_source: str, **config: object) -> str:
    source = fetch_snapshot(tokenizer_source, None)
    given = source.fields("config.json")
    token_fields = {name: given[name] for name in _TOKENIZER_FIELDS if name in given}
    write_tiny_model(folder, "", **_SIZES, **token_fields, **config)
    for name in _TOKENIZER_FILES:
        (folder / name).write_text(source.text(name), "utf-8")
    return str(folder)
