# vLLM with attnd's plugin, for Compose's `vllm` profile. The build context is the repository's root.
FROM debian:13.8-slim AS build
WORKDIR /src
COPY . .
RUN ./run wheel

FROM debian:13.8-slim
COPY --from=build /src/dist/attnd-*.whl /tmp/
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && python3 -m venv /opt/vllm \
    && /opt/vllm/bin/pip install --no-cache-dir "$(echo /tmp/attnd-*.whl)[vllm]" \
    && rm -rf /var/lib/apt/lists/* /tmp/attnd-*.whl \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/cache/vllm --shell /usr/sbin/nologin vllm
# Without these, vLLM reports usage, probes an external address, and binds its own sockets to the
# interface that it found.
ENV VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
# This user owns the client's secrets. Downloaded models go in its home directory.
USER 10001:10001
ENTRYPOINT ["/opt/vllm/bin/vllm", "serve"]
