# A GPU worker, without the control plane's dependencies: it runs only `inferenceflow worker`.

# The version that the `gpu` extra pins.
FROM vllm/vllm-openai:v0.32.0

# Only the worker's own dependencies, at their locked versions. vLLM is not named, so the image's
# vLLM, torch and CUDA libraries stay as they are.
RUN --mount=type=bind,target=/src \
	uv pip install --system --no-cache --group /src/pyproject.toml:worker \
		--constraints /src/requirements/worker-only.txt \
	&& uv pip install --system --no-cache --no-deps /src \
	&& inferenceflow worker --help

ENV PYTHONUNBUFFERED=1

ENTRYPOINT ["inferenceflow"]
CMD ["worker", "--help"]
