"""Tenants, models and batch lines for tests. Nothing here needs the network."""

import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from billing import tenants
from billing.models import ApiKey, Tenant, Wallet
from experiments.tiny_model import write_tiny_model, write_tiny_vision_model
from scheduling.catalog.served_models import register_model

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


@functools.cache
def _shared_folder():
    folder = tempfile.TemporaryDirectory()
    write_tiny_model(Path(folder.name), CHAT_TEMPLATE)
    return folder


def make_model(name="tiny", **options):
    return register_model(_shared_folder().name, name=name, **options)


def make_vision_model(name="seeing", **options):
    """It can see. `tests.images` draws what to show it."""
    folder = write_tiny_vision_model(Path(_shared_folder().name) / "seeing")
    return register_model(str(folder), name=name, **options)


def make_embedding_model(folder, name="encoder", **options):
    """Its vectors have 8 dimensions, and it was trained on 100 of its 512 positions."""
    write_tiny_model(folder, chat_template="")
    config = {"architectures": ["BertModel"], "hidden_size": 8, "max_position_embeddings": 512}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 100}))
    return register_model(str(folder), name=name, **options)


def make_reranker(folder, name="reranker", **options):
    """It has a token for each byte, adds three to a pair, and has a context of 100."""
    classifier = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
    write_tiny_model(folder, chat_template="", max_position_embeddings=102, **classifier)
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 100}')
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["post_processor"] = {"type": "BertProcessing", "cls": ["!", 0], "sep": ["#", 2]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return register_model(str(folder), name=name, **options)


def chat_line(custom_id, text="Hello", **body):
    body = {"model": "tiny", "messages": [{"role": "user", "content": text}], **body}
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": body}


def jsonl(lines) -> bytes:
    """Dicts become JSON; strings stay as they are."""
    texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
    return "".join(f"{text}\n" for text in texts).encode()
