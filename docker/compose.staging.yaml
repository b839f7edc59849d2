# An overlay that cannot spend money or reach production's data, whatever .env says:
#   docker compose -p inferenceflow-staging -f compose.yaml -f compose.staging.yaml up --detach
# Keep the -p: a COMPOSE_PROJECT_NAME in .env overrides this name and selects production's volumes.
name: inferenceflow-staging

x-own-redis: &own-redis
  WORKER_REDIS_URL: redis://:${REDIS_PASSWORD}@redis:6379/0

x-isolated: &isolated
  environment:
    <<: *own-redis
    DATABASE_URL: postgres://inferenceflow:${POSTGRES_PASSWORD}@postgres:5432/inferenceflow
    REDIS_URL: redis://:${REDIS_PASSWORD}@redis:6379/0
    HOST_REDIS_URL: ""
    STORAGE_ROOT: /var/lib/inferenceflow/files
    AUTOSCALE_ENABLED: "false"
    PROVISIONING_ENABLED: "false"
    REVIEWED_GPU_EXPERIMENT_ENABLED: "false"
    GUARD_ENABLED: "false"
    STRIPE_ENABLED: "false"
    PUBLIC_BETA_ENABLED: "false"
    # With a key and a copy of production's database, the watchdog would delete production's pods.
    RUNPOD_API_KEY: ""
    GUARD_RUNPOD_API_KEY: ""
    VAST_API_KEY: ""
    LAMBDA_API_KEY: ""
    STRIPE_SECRET_KEY: ""
    STRIPE_WEBHOOK_SECRET: ""

services:
  migrate: *isolated
  dispatcher: *isolated
  control: *isolated
  beat: *isolated
  web:
    <<: *isolated
    ports: !override ["127.0.0.1:8100:8000"]
  flower:
    environment: *own-redis
    ports: !override ["127.0.0.1:5655:5555"]
  worker:
    environment: *own-redis
