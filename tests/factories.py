"""Tenants, models and batch lines for tests. Nothing here needs the network."""

import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tokenizers import pre_tokenizers

from billing import tenants
from billing.models import ApiKey, Tenant, Wallet
from scheduling.fleet.catalog import register_model

CHAT = "/v1/chat/completions"
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:{{ message.content }}\n{% endfor %}"
    "{% if tools %}{{ tools | tojson }}{% endif %}"
)


@dataclass
class Customer:
    tenant: Tenant
    key: ApiKey
    secret: str

    @property
    def wallet(self):
        return Wallet.objects.get(tenant=self.tenant)


def make_customer(name="acme", credit_micro_usd=10_000_000):
    tenant = tenants.create_tenant(name, credit_micro_usd=credit_micro_usd)
    secret = tenants.issue_key(tenant)
    return Customer(tenant, tenants.authenticate(secret), secret)


def write_model_folder(folder: Path) -> Path:
    """A model with no weights, whose tokenizer gives one token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    files = {
        "config.json": {"max_position_embeddings": 2048},
        "tokenizer_config.json": {"chat_template": CHAT_TEMPLATE},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(alphabet)}, "merges": []},
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


@functools.cache
def _shared_folder():
    folder = tempfile.TemporaryDirectory()
    write_model_folder(Path(folder.name))
    return folder


def make_model(name="tiny", **options):
    return register_model(_shared_folder().name, name=name, **options)


def chat_line(custom_id, text="Hello", **body):
    body = {"model": "tiny", "messages": [{"role": "user", "content": text}], **body}
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def jsonl(lines) -> bytes:
    """Dicts become JSON; strings stay as they are."""
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    return "".join(f"{text}\n" for text in texts).encode()
