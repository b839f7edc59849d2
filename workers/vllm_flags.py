"""The operator's vLLM arguments that decide its use of GPUs, read without loading vLLM."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NoReturn, Self

import yaml

_SHORT = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class VllmFlags:
    """Fields named as in vLLM. Each is None unless the arguments or their `--config` set it."""

    tensor_parallel_size: int | None = None
    pipeline_parallel_size: int | None = None
    prefill_context_parallel_size: int | None = None
    data_parallel_size: int | None = None
    device_ids: str | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: str | None = None
    kv_cache_dtype: str | None = None
    cpu_offload_gb: str | None = None
    quantization: str | None = None

    @classmethod
    def of(cls, arguments: Sequence[str]) -> Self:
        """Parses the arguments. Invalid ones set nothing here, since vLLM will reject them."""
        parser = _RaisingParser(add_help=False)
        parser.add_argument("--config")
        for name in (each.name for each in fields(cls)):
            kind = int if name.endswith("_size") else float if "utilization" in name else str
            short = [_SHORT[name]] if name in _SHORT else []
            parser.add_argument(_dashed(f"--{name}"), *short, type=kind)
        try:
            words = [_dashed(word) for word in arguments]
            if config := parser.parse_known_args(words)[0].config:
                words = [*_config_arguments(config), *words]
            found = vars(parser.parse_known_args(words)[0])
        except (ValueError, TypeError, OSError, yaml.YAMLError):
            return cls()
        return cls(**{each.name: found[each.name] for each in fields(cls)})

    def gpu_count(self, available: int) -> int | None:
        """The number of GPUs that the engine will use. None if unstated: vLLM then uses one."""
        if self.device_ids:  # The ids may name any of the GPUs.
            return available
        sizes = [
            self.tensor_parallel_size,
            self.pipeline_parallel_size,
            self.prefill_context_parallel_size,
            self.data_parallel_size,
        ]
        stated = [max(1, size) for size in sizes if size is not None]
        return math.prod(stated) if stated else None

    @property
    def sets_memory(self) -> bool:
        return bool(self.gpu_memory_utilization or self.kv_cache_memory_bytes)


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _dashed(word: str) -> str:
    """Replaces the underscores that vLLM also accepts in a flag's name."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _config_arguments(path: str) -> list[str]:
    config = dict(yaml.safe_load(Path(path).read_bytes()) or {})
    return [_dashed(f"--{name}={value}") for name, value in config.items() if value is not None]
