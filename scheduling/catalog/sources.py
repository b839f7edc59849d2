"""Fetch a model's config and tokenizer from Hugging Face or a folder, at an exact revision."""

import fnmatch
import functools
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from billing.errors import DomainError
from scheduling.catalog import vocabularies
from scheduling.prompts.families import ModelFiles, Renderer, Traits, traits_of
from scheduling.prompts.tokenizer import Tokenizer
from scheduling.prompts.vision import Vision, vision_of

# An engine will not start unless its KV cache holds one whole context, so longer ones are opt-in.
DEFAULT_MAX_CONTEXT = 32_768
UNSTATED_CONTEXT = 2048  # vLLM's default when the config states no context length.

# Sentence Transformers' layers after the pooling. The last of them sets a vector's size.
_PROJECTIONS = ("3_Dense/config.json", "2_Dense/config.json")
_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    *_PROJECTIONS,
)
# A folder's revision is a digest of `_FILES`, and must not change, so these are listed apart.
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_UNDIGESTED_FILES = (
    *("params.json", "tekken.json", "tiktoken.model", _TOOL_TEMPLATE),
    *("preprocessor_config.json", "processor_config.json"),
)

# The keys of Mistral's params.json, and their names in a config.json.
_MISTRAL_NAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "n_layers": "num_hidden_layers",
}
# What transformers assumes for a config that leaves its context out, by `model_type`.
_UNSTATED_CONTEXTS = {
    **dict.fromkeys(("gemma3n", "gemma3n_text"), 32_768),
    **dict.fromkeys(("gemma3", "gemma3_text", "gemma4", "gemma4_text"), 131_072),
    **dict.fromkeys(("llama4", "llama4_text", "mistral"), 131_072),
}
# vLLM chooses these models' renderer by their architecture.
_DEEPSEEK_TYPES = {
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
}


class HubUnavailableError(DomainError):
    """Hugging Face failed in a way that may be temporary."""


@dataclass(frozen=True)
class ModelSnapshot:
    """A model's config and tokenizer files at one revision. Only workers fetch the weights."""

    repository: str
    revision: str
    texts: dict[str, str]
    filenames: frozenset[str] = frozenset()  # All of its files, including the weights.

    def text(self, filename: str) -> str:
        if filename not in self.texts:
            raise DomainError(
                f"{self.repository} has no {filename}: it must be a model in Hugging Face's "
                "format, with a fast tokenizer."
            )
        return self.texts[filename]

    def fields(self, filename: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.texts.get(filename, "{}")))
        except (ValueError, TypeError):
            raise DomainError(f"The {filename} of {self.repository} is not valid JSON.") from None

    @property
    def config(self) -> dict[str, Any]:
        """The fields of config.json, or of Mistral's params.json under the same names."""
        if "config.json" in self.texts or "params.json" not in self.texts:
            self.text("config.json")
            return self.fields("config.json")
        params = {_MISTRAL_NAMES.get(k, k): v for k, v in self.fields("params.json").items()}
        return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], **params}

    @property
    def model_type(self) -> str:
        return _DEEPSEEK_TYPES.get(self.architecture) or str(self.config.get("model_type") or "")

    @property
    def renderer(self) -> Renderer:
        if self.model_type == "gpt_oss":
            return Renderer.HARMONY
        if self.architecture in _DEEPSEEK_TYPES:
            return Renderer.DEEPSEEK
        # vLLM prefers Mistral's own format where the weights come in it too.
        has_mistral_weights = self._has("consolidated*.safetensors")
        is_usable_without = "tokenizer.json" in self.texts and bool(self.chat_templates)
        if "tekken.json" in self.texts and (has_mistral_weights or not is_usable_without):
            return Renderer.TEKKEN
        if has_mistral_weights and self._has("tokenizer.model.v*"):
            return Renderer.MISTRAL
        needs_remote_code = "tiktoken.model" in self.texts and "tokenizer.json" not in self.texts
        return Renderer.OWN_CODE if needs_remote_code else Renderer.JINJA

    def _has(self, pattern: str) -> bool:
        return bool(fnmatch.filter(self.filenames, pattern))

    @functools.cached_property
    def tokenizer(self) -> str:
        """The text of the model's tokenizer.json, or of one converted from tekken or tiktoken."""
        try:
            if self.renderer is Renderer.TEKKEN:
                return vocabularies.from_tekken(self.texts["tekken.json"])
            if self.renderer is Renderer.OWN_CODE:
                entries = self.fields("tokenizer_config.json").get("added_tokens_decoder", {})
                added = {int(number): entry["content"] for number, entry in entries.items()}
                return vocabularies.from_tiktoken(self.texts["tiktoken.model"], added)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            message = f"The tokenizer of {self.repository} cannot be loaded: {error!r:.200}."
            raise DomainError(message) from error
        return self.text("tokenizer.json")

    @property
    def traits(self) -> Traits:
        """The model's family, its parsers and what it can do."""
        files = ModelFiles(
            repository=self.repository,
            model_type=self.model_type,
            renderer=self.renderer,
            templates=self.chat_templates,
            special_tokens=self.special_tokens,
            tokenizer=self.tokenizer,
        )
        return traits_of(files)

    @property
    def vision(self) -> Vision | None:
        """The rule for an image's tokens, or None if the model cannot see."""
        if self._embeds or self.scores_pairs:
            return None
        processor = self.fields("preprocessor_config.json") | self.fields("processor_config.json")
        if isinstance(nested := processor.get("image_processor"), dict):
            processor |= nested
        tokenizer = functools.cache(lambda: Tokenizer(self.tokenizer))

        def count(text: str) -> int:
            return len(tokenizer().encode([text], add_special_tokens=False)[0])

        return vision_of(self.config, processor, count)

    @property
    def context_length(self) -> int | None:
        positions = self._config_int(
            *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
            *("model_max_length", "max_sequence_length", "max_seq_length", "seq_len"),
        ) or _UNSTATED_CONTEXTS.get(self.model_type)
        if positions is None or not (self._embeds or self.scores_pairs):
            return positions
        # An encoder is often trained on fewer tokens than it has positions, and vLLM uses that.
        trained = self.fields("sentence_bert_config.json").get("max_seq_length")
        stated = trained or self.fields("tokenizer_config.json").get("model_max_length")
        return min(positions, int(stated or positions))

    @property
    def default_context(self) -> int:
        """The context length to serve, in tokens, unless one is given or fitted to a GPU."""
        return min(self.context_length or UNSTATED_CONTEXT, DEFAULT_MAX_CONTEXT)

    @property
    def embedding_size(self) -> int | None:
        """The dimensions of an embedding, or None for any other kind of model."""
        if not self._embeds:
            return None
        sizes = [self.fields(name).get("out_features") for name in _PROJECTIONS]
        size = next(filter(None, sizes), None) or self.hidden_size
        if size is None:
            raise DomainError(f"The config.json of {self.repository} states no hidden_size.")
        return int(size)

    @property
    def hidden_size(self) -> int | None:
        return self._config_int("hidden_size", "d_model", "n_embd")

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or [""])[0])

    @property
    def scores_pairs(self) -> bool:
        """Whether vLLM treats it as a cross-encoder: it classifies a text with a single label."""
        labels = len(self.config.get("id2label") or ()) or self.config.get("num_labels")
        return self.architecture.endswith("ForSequenceClassification") and labels == 1

    @property
    def _embeds(self) -> bool:
        """Whether vLLM treats it as an embedding model: it has a pooling layer, or no LM head."""
        if self.scores_pairs:
            return False
        name = self.architecture
        is_bare = name.endswith("Model") and not name.endswith(("LMHeadModel", "ChatModel"))
        has_chat = bool(self.chat_templates)  # Some chat models, like ChatGLM, have a bare name.
        return "Pooling" in self.texts.get("modules.json", "") or (is_bare and not has_chat)

    def _config_int(self, *names: str) -> int | None:
        config = self.config
        config |= config.get("text_config") or config.get("language_config") or {}
        return next((int(config[name]) for name in names if config.get(name)), None)

    @property
    def chat_templates(self) -> dict[str, str]:
        of_tokenizer = self.fields("tokenizer_config.json").get("chat_template")
        found = self.texts.get("chat_template.jinja") or of_tokenizer or self._json_template or []
        has_processor = "preprocessor_config.json" in self.texts
        # vLLM prefers an image processor's template to the tokenizer's, except with tools.
        if isinstance(found, str) and found == of_tokenizer and has_processor:
            preferred = self._json_template or found
            if preferred != found:
                return {"default": preferred, "tool_use": found}
        if not isinstance(found, str):
            return {entry["name"]: entry["template"] for entry in found}
        for_tools = self.texts.get(_TOOL_TEMPLATE)
        return {"default": found} | ({"tool_use": for_tools} if for_tools else {})

    @property
    def _json_template(self) -> Any:
        return self.fields("chat_template.json").get("chat_template")

    @property
    def special_tokens(self) -> dict[str, str]:
        fields = self.fields("special_tokens_map.json") | self.fields("tokenizer_config.json")
        tokens = {k: v.get("content") if isinstance(v, dict) else v for k, v in fields.items()}
        return {k: v for k, v in tokens.items() if k.endswith("_token") and isinstance(v, str)}


def is_folder(source: str) -> bool:
    return source.startswith(("/", ".", "~")) or Path(source).is_dir()


def fetch_snapshot(source: str, revision: str | None) -> ModelSnapshot:
    if not is_folder(source):
        return _from_hub(source, revision)
    if revision:
        raise DomainError("A folder has no revisions to choose from: leave the revision out.")
    return _from_folder(Path(source).expanduser().resolve())


def fetch_registered(repository: str, revision: str) -> ModelSnapshot:
    """The snapshot of a stored revision. A folder has only its present files."""
    return fetch_snapshot(repository, None if is_folder(repository) else revision)


def fetch_file(snapshot: ModelSnapshot, name: str) -> Path:
    """The path of one of the snapshot's files, which is downloaded if need be."""
    repository, revision = snapshot.repository, snapshot.revision
    if is_folder(repository):
        return Path(repository, name)
    with _translate_hub_errors(repository, revision):
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))


def _from_folder(folder: Path) -> ModelSnapshot:
    try:
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        present = (name for name in _FILES + _UNDIGESTED_FILES if (folder / name).is_file())
        texts = {name: (folder / name).read_text("utf-8") for name in present}
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "a file is not text"
        raise DomainError(f"The model folder {folder} cannot be read ({cause}).") from None
    digested = {name: text for name, text in texts.items() if name in _FILES}
    digest = hashlib.sha256(json.dumps([digested, sizes], sort_keys=True).encode()).hexdigest()
    return ModelSnapshot(str(folder), f"local-{digest[:16]}", texts, frozenset(sizes))


def _from_hub(repository: str, revision: str | None) -> ModelSnapshot:
    with _translate_hub_errors(repository, revision):
        info = huggingface_hub.model_info(repository, revision=revision, timeout=30)
        present = {sibling.rfilename for sibling in info.siblings or []}
        # A gated model shows its info to anyone, so only a download proves access.
        paths = {
            name: huggingface_hub.hf_hub_download(repository, name, revision=info.sha)
            for name in _FILES + _UNDIGESTED_FILES
            if name in present
        }
    texts = {name: Path(path).read_text("utf-8") for name, path in paths.items()}
    return ModelSnapshot(repository, str(info.sha), texts, frozenset(present))


@contextmanager
def _translate_hub_errors(repository: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise DomainError(
            f"{repository} is gated: accept its terms on Hugging Face, and set HF_TOKEN to a "
            "token of that account."
        ) from None
    except errors.RevisionNotFoundError:
        raise DomainError(f"{repository} has no revision {revision!r}: check it.") from None
    except errors.OfflineModeIsEnabled:
        raise DomainError(
            f"{repository} must be looked up on Hugging Face: unset HF_HUB_OFFLINE, or give a "
            "local folder."
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
        if status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise HubUnavailableError(
                f"Hugging Face answered {status} for {repository}: try again later, or give a "
                "local folder."
            ) from None
        raise DomainError(
            f"{repository!r} is neither a folder nor a model that Hugging Face will give: check "
            "the name, and set HF_TOKEN if it is private or gated."
        ) from None
    except Exception as error:  # The hub's HTTP client, and so its errors, vary between releases.
        raise HubUnavailableError(
            f"Hugging Face could not be reached for {repository} ({type(error).__name__}): check "
            "the network, or give a local folder."
        ) from error
