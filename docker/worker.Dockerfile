# A GPU worker. A rented pod runs it as `inferenceflow worker --model ...`.

# The version that the `gpu` extra pins.
FROM vllm/vllm-openai:v0.32.0

# Without the extra, so that the image's own vLLM, torch and CUDA libraries stay as they are. The
# lock keeps whatever both need at versions that suit both.
RUN --mount=type=bind,target=/src \
	uv pip install --system --no-cache --constraints /src/requirements/worker-gpu.txt /src \
	&& inferenceflow worker --help

ENV PYTHONUNBUFFERED=1

ENTRYPOINT ["inferenceflow"]
CMD ["worker", "--help"]
