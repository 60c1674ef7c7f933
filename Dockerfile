# The workers, the sweeper and the gateway. It holds no torch.
#   docker build --tag remory:0.1.0 .
FROM docker.io/library/python:3.12.11-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY remory remory
COPY worker worker
COPY model_repo model_repo
RUN python3 -m venv --without-pip /opt/remory \
    && python3 -m pip --python /opt/remory/bin/python install --constraint constraints.txt '.[worker,gateway]'

FROM docker.io/library/python:3.12.11-slim-bookworm
COPY --from=build /opt/remory /opt/remory
RUN useradd --uid 10001 --user-group --home-dir /tmp remory
# Transformers would otherwise say, at each start, that torch is missing.
ENV PATH=/opt/remory/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1 TRANSFORMERS_NO_ADVISORY_WARNINGS=1 TOKENIZERS_PARALLELISM=false
USER 10001:10001
CMD ["celery", "--quiet", "--app", "worker.app", "worker", "--concurrency=4", "--loglevel=INFO", "--without-gossip", "--without-mingle", "--without-heartbeat"]
