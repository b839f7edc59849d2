"""A request's whole way, from validation through our worker to vLLM's renderer and parsers.

Only the engine's core is left out: what the model "writes" is given by the test.
"""

import asyncio
import copy
import functools
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec

from scheduling.intake.token_counter import TokenCounter
from scheduling.prompts.errors import RequestError
from tests.factories import CHAT
from workers.engines.vllm import start
from workers.engines.vllm.arguments import parse_arguments
from workers.engines.vllm.engine import VllmEngine
from workers.messages import Lease, LeasedRequest, Priority, TokenIds

# vLLM inspects each architecture in a process of its own, which is slow, so all share this one.
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 201_088,
    "max_position_embeddings": 32_768,
}
_parsed = functools.cache(lambda arguments: parse_arguments(list(arguments)))


class ScriptedCore:
    errored = False
    input_processor = None

    def __init__(self, options, model_type):
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.renderers import renderer_from_config

        folder = Path(shutil.copytree(options.model, f"{options.model}-engine", dirs_exist_ok=True))
        (folder / "config.json").write_text(json.dumps(_LLAMA))
        options.model = str(folder)
        if model_type in ("deepseek_v32", "deepseek_v4", "deepseek_v41"):
            options.tokenizer_mode = model_type  # As vLLM does for their architectures.
        self.vllm_config = AsyncEngineArgs.from_cli_args(options).create_engine_config()
        self.model_config = self.vllm_config.model_config
        self.renderer = renderer_from_config(self.vllm_config)
        self.model_config.hf_config.model_type = model_type
        self.is_harmony = model_type == "gpt_oss"
        self.writes = ""

    async def get_supported_tasks(self):
        return ("generate",)

    def check_admission(self, *args, **kwargs):
        pass

    def encode(self, text):
        from vllm.entrypoints.openai.parser.harmony_utils import get_encoding

        if self.is_harmony:
            return get_encoding().encode(text, allowed_special="all")
        tokenizer, ids = self.renderer.tokenizer, []
        for piece in re.split(r"(\[/?[A-Z_]+\])", text):  # Mistral's library reads these as text.
            known = tokenizer.get_vocab().get(piece)
            ids += [known] if known else tokenizer.encode(piece, add_special_tokens=False)
        return ids

    async def generate(self, prompt, sampling, request_id, **extras):
        from vllm.outputs import CompletionOutput, RequestOutput

        tokenizer, config = self.renderer.tokenizer, self.vllm_config.structured_outputs_config
        sampling.verify(self.model_config, None, config, tokenizer)
        self.prompt_ids, self.sampling, self.extras = prompt["prompt_token_ids"], sampling, extras
        ids = self.encode(self.writes)
        text = self.writes if self.is_harmony else self._detokenize(ids)
        output = CompletionOutput(0, text, ids, None, None, "stop")
        yield RequestOutput(request_id, None, self.prompt_ids, None, [output], finished=True)

    def _detokenize(self, ids):
        """As the engine does, which drops special tokens unless a parser has asked for them."""
        from vllm.v1.engine.detokenizer import IncrementalDetokenizer

        request = SimpleNamespace(
            request_id="1",
            sampling_params=self.sampling,
            prompt_token_ids=self.prompt_ids,
            prompt_embeds=None,
        )
        detokenizer = IncrementalDetokenizer.from_new_request(self.renderer.tokenizer, request)
        detokenizer.update(ids, False)
        return detokenizer.output_text


class Served:
    """A registered model, and a worker for it with the operator's `arguments`."""

    def __init__(self, model, model_type, *arguments):
        self.revision = model.current_revision
        self.engine = VllmEngine(list(arguments), has_gpu=False)
        self._loop = asyncio.new_event_loop()

        def start_core(options, *_):
            self.core, self.options = ScriptedCore(options, model_type), options
            return self.core

        async def load(spec):
            await self.engine.prepare()
            await self.engine.load(spec)

        with (
            mock.patch.dict("os.environ"),
            mock.patch.object(start, "parse_arguments", lambda a: copy.deepcopy(_parsed(tuple(a)))),
            mock.patch.object(start, "_start_engine", start_core),
        ):
            self._loop.run_until_complete(load(self.revision.spec))

    def close(self):
        self.core.renderer.shutdown()
        self._loop.close()

    def measure(self, **body):
        body = {"messages": [{"role": "user", "content": "Is the parcel late?"}], **body}
        (measured,) = TokenCounter(self.revision, CHAT).measure([body])
        if isinstance(measured, RequestError):
            raise measured
        return measured

    def ask(self, writes, **body):
        """The answer's message and the usage. vLLM renders the stored body itself."""
        self.measured = self.measure(**body)
        return self.run(writes, self.measured.body)

    def ask_by_ids(self, writes, **body):
        """The same, but the worker is sent validation's token ids and no messages."""
        self.measured = self.measure(**body)
        textless = {k: v for k, v in json.loads(self.measured.body).items() if k != "messages"}
        packed = msgspec.msgpack.encode(TokenIds(0, self.measured.prompts))
        return self.run(writes, json.dumps(textless), token_ids={1: (packed, None)})

    def run(self, writes, stored_body, endpoint=CHAT, **ids):
        self.core.writes = writes
        request = LeasedRequest(1, 1, 0, msgspec.Raw(stored_body.encode()))
        lease = Lease(
            boot_id="",
            id=1,
            job="",
            endpoint=endpoint,
            priority=Priority.NORMAL,
            cache_salt="salt",
            requests=[request],
            **ids,
        )
        answer, usage = self._loop.run_until_complete(self.engine.answer(lease, request))
        return answer["choices"][0].get("message"), usage
