# InferenceFlow on one machine. docs/deployment.md has the steps.
name: inferenceflow

x-service: &service
  restart: unless-stopped
  init: true
  logging:
    driver: local # This driver rotates logs.

x-worker-redis: &worker-redis
  WORKER_REDIS_URL: ${WORKER_REDIS_URL:-redis://:${REDIS_PASSWORD}@redis:6379/0}
  LOG_FORMAT: ${LOG_FORMAT:-json}

x-control-image: &control-image
  <<: *service
  image: ${COMPOSE_PROJECT_NAME}-control
  pull_policy: never # `migrate` builds it.
  cap_drop: [ALL]

x-control-plane: &control-plane
  <<: *control-image
  env_file: .env
  environment:
    <<: *worker-redis
    SECRET_KEY: ${SECRET_KEY:?set it in docker/.env}
    DATABASE_URL: ${DATABASE_URL:-postgres://inferenceflow:${POSTGRES_PASSWORD}@postgres:5432/inferenceflow}
    REDIS_URL: ${REDIS_URL:-redis://:${REDIS_PASSWORD}@redis:6379/0}
    # A proxy on the host arrives from Docker's gateway, and the port is published on loopback alone.
    FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-*}
  volumes: [files:/var/lib/inferenceflow]
  depends_on:
    migrate: { condition: service_completed_successfully }
    redis: { condition: service_healthy }

services:
  postgres:
    <<: *service
    image: postgres:17
    # By default, its log would quote rows, which hold prompts.
    command: [postgres, -c, log_error_verbosity=terse, -c, log_min_error_statement=panic]
    environment:
      POSTGRES_USER: inferenceflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
    shm_size: 1g
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=inferenceflow]
      interval: 5s
      start_period: 60s

  redis:
    <<: *service
    image: redis:7.4
    # No persistence: PostgreSQL is the source of truth.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in docker/.env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 5s

  migrate:
    <<: *control-plane
    build: { context: .., dockerfile: docker/control.Dockerfile }
    command: [migrate, --no-input]
    restart: "no"
    depends_on:
      postgres: { condition: service_healthy }

  web:
    <<: *control-plane
    command: [serve, web, --listen, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8000/readyz', trust_env=False).raise_for_status()"]
      interval: 10s
      start_period: 60s

  dispatcher:
    <<: *control-plane
    command: [dispatch]

  control:
    <<: *control-plane
    command: [serve, control]

  beat:
    <<: *control-plane
    command: [serve, beat]

  flower:
    <<: *control-image
    command: [serve, flower, --listen, 0.0.0.0, --port, "5555"]
    environment:
      <<: *worker-redis
      FLOWER_PASSWORD: ${FLOWER_PASSWORD:?set it in docker/.env}
    ports: ["127.0.0.1:5555:5555"]
    depends_on:
      redis: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5555/healthcheck', trust_env=False).raise_for_status()"]
      interval: 10s
      start_period: 60s

  # The worker gets no database, Django or payment secret.
  worker:
    <<: *service
    profiles: [gpu]
    image: ${COMPOSE_PROJECT_NAME}-worker
    pull_policy: never
    build: { context: .., dockerfile: docker/worker.Dockerfile }
    command: [worker, --model, "${MODEL:-Qwen/Qwen3-4B}", --name, gpu-1, --remote-control]
    environment:
      <<: *worker-redis
      HF_TOKEN:
    volumes: [models:/root/.cache]
    shm_size: 16g # vLLM's processes share tensors there.
    stop_grace_period: 310s # It drains for up to 300 s.
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]
    depends_on:
      redis: { condition: service_healthy }

volumes:
  postgres:
  files:
  models:
