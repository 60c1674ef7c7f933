# The whole service on one machine with one NVIDIA GPU. docs/deployment.md says how to fill .env.
name: remory

x-client: &client
  image: remory:0.1.0
  # Built by the worker's service, and never looked for in a registry.
  pull_policy: never
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis: {condition: service_healthy}
    s3: {condition: service_started}

x-storage: &storage
  REMORY_REDIS_URL: redis://:${REDIS_PASSWORD:?put it in .env}@redis:6379/0
  REMORY_S3_BUCKET: remory
  REMORY_S3_ENDPOINT_URL: http://s3:9000
  REMORY_S3_REGION: us-east-1
  REMORY_S3_ACCESS_KEY_ID: remory
  REMORY_S3_SECRET_ACCESS_KEY: ${S3_PASSWORD:?put it in .env}

services:
  redis:
    image: docker.io/library/redis:8.2.2-alpine
    user: redis
    restart: unless-stopped
    # The password comes through standard input, since any user of the machine can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - --bind 0.0.0.0 --port 6379 --dir /data --appendonly yes <<END
        requirepass "$$REDISCLI_AUTH"
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?put it in .env}
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s
    volumes: [redis:/data]

  s3:
    # Silo is a maintained fork of MinIO, and opens its volumes.
    image: ${S3_IMAGE:-docker.io/pgsty/silo:RELEASE.2026-10-26T00-00-00Z}
    restart: unless-stopped
    # On a single drive a folder is a bucket.
    # The image's entry point knows its program's name. Some builds of MinIO have only the program.
    entrypoint: [sh, -c]
    command:
      - |
        set -e
        mkdir -p /data/remory
        program=$$(command -v docker-entrypoint.sh || echo minio)
        exec "$$program" server --quiet --certs-dir /tmp/certs --address 0.0.0.0:9000 /data
    environment:
      MINIO_ROOT_USER: remory
      MINIO_ROOT_PASSWORD: ${S3_PASSWORD:?put it in .env}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
      MINIO_CALLHOME_ENABLE: "off"
    volumes: [s3:/data]

  triton:
    image: remory-triton:0.1.0
    pull_policy: build
    build: {context: ., dockerfile: Dockerfile.triton}
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      REMORY_DEVICE: cuda:0
      REMORY_CHECKPOINT: ${REMORY_CHECKPOINT:-}
      REMORY_CHECKPOINT_REVISION: ${REMORY_CHECKPOINT_REVISION:-}
      REMORY_CONTEXT_LIMIT: ${REMORY_CONTEXT_LIMIT:-}
      HF_TOKEN: ${HF_TOKEN:-}
    shm_size: 2gb
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, python3, -m, remory.engine.probe, "127.0.0.1:8000"]
      interval: 20s
      timeout: 20s
      start_period: 1h
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    volumes: [models:/cache]
    networks: [engine]

  worker:
    <<: *client
    pull_policy: build
    build: {context: .}
    environment:
      <<: *storage
      REMORY_TRITON_URL: triton:8001
      REMORY_ENGINE_WAIT_S: 3600
      REMORY_DRAIN_TIMEOUT_S: 30
      REMORY_SUMMARY_URL: ${REMORY_SUMMARY_URL:-}
      REMORY_SUMMARY_THINKING: ${REMORY_SUMMARY_THINKING:-}
    stop_grace_period: 1m
    networks: [default, engine]

  gateway:
    <<: *client
    command: [remory, serve, --host=0.0.0.0, --port=8080]
    environment:
      <<: *storage
      REMORY_API_KEYS: '{"${API_KEY:?put it in .env}": "default"}'
      REMORY_UPSTREAM_URL: ${REMORY_UPSTREAM_URL:-}
    stop_grace_period: 30s
    ports: ["127.0.0.1:8080:8080"]

# Only the worker shares a network with Triton.
networks:
  engine:

volumes:
  redis:
  s3:
  models:
