# The control plane: web, dispatcher, control worker, beat and Flower. It has no torch or vLLM.

FROM python:3.11-slim-trixie AS build

COPY requirements/control.txt /src/requirements/
RUN --mount=type=cache,target=/root/.cache/pip \
	python -m venv /opt/inferenceflow \
	&& /opt/inferenceflow/bin/pip install --no-deps --require-hashes -r /src/requirements/control.txt

COPY . /src
RUN --mount=type=cache,target=/root/.cache/pip \
	/opt/inferenceflow/bin/pip install --no-deps /src

FROM python:3.11-slim-trixie

# `backup` and `restore` need the client of the server's own version, which compose.yaml sets.
RUN apt-get update \
	&& apt-get install -y --no-install-recommends postgresql-client-17 \
	&& rm -rf /var/lib/apt/lists/* \
	&& useradd --create-home --uid 10001 inferenceflow \
	&& install -d -o inferenceflow -m 0700 /var/lib/inferenceflow

COPY --from=build /opt/inferenceflow /opt/inferenceflow

ENV PATH=/opt/inferenceflow/bin:$PATH \
	PYTHONUNBUFFERED=1 \
	STORAGE_ROOT=/var/lib/inferenceflow/files

USER 10001
WORKDIR /home/inferenceflow
EXPOSE 8000

ENTRYPOINT ["inferenceflow"]
CMD ["help"]
