# One image for every service, the gateway and the command line.
FROM python:3.14-slim AS build

# "otel" alone gives a base for your own agents, without the ML stack or the model.
ARG EXTRAS=triage,otel,schema-registry
ENV PATH=/opt/callmesh/venv/bin:$PATH \
    HF_HOME=/opt/callmesh/models \
    CALLMESH_CACHE_DIR=/opt/callmesh/cache

WORKDIR /build
RUN python -m venv /build/tools && /build/tools/bin/pip install --quiet uv
COPY pyproject.toml requirements.lock README.md /build/
COPY shared /build/shared
COPY services /build/services
RUN python -m venv --without-pip /opt/callmesh/venv \
    && /build/tools/bin/uv pip install --quiet --compile-bytecode --link-mode copy \
       --python /opt/callmesh/venv --constraint requirements.lock ".[$EXTRAS]"
# With the model inside, a container starts in seconds and needs no route to a model hub.
RUN mkdir -p /opt/callmesh/cache /opt/callmesh/data /opt/callmesh/state \
    && case "$EXTRAS" in *triage*) callmesh triage prepare ;; esac \
    && chmod -R a+rX /opt/callmesh

FROM python:3.14-slim

RUN useradd --uid 10001 --create-home callmesh
COPY --from=build --chown=10001 /opt/callmesh /opt/callmesh
ENV PATH=/opt/callmesh/venv/bin:$PATH \
    HF_HOME=/opt/callmesh/models \
    CALLMESH_CACHE_DIR=/opt/callmesh/cache \
    CALLMESH_STATE_DIR=/opt/callmesh/state \
    CALLMESH_LOG_FORMAT=json \
    CALLMESH_METRICS_HOST=0.0.0.0 \
    CALLMESH_METRICS_PORT=9464

USER 10001
WORKDIR /app
EXPOSE 9464
CMD ["callmesh", "--help"]
