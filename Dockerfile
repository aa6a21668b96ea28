# Debian 13, for Mesa's drivers with cooperative matrices.
FROM debian:13.8-slim AS build
WORKDIR /src
COPY . .
RUN ./run package

FROM debian:13.8-slim
COPY --from=build /src/build/attnd_*.deb /tmp/
# Mesa drives AMD and Intel. NVIDIA's driver is mounted by its container toolkit, and loads EGL and X11.
RUN apt-get update \
    && apt-get install -y --no-install-recommends /tmp/attnd_*.deb \
        libegl1 libvulkan1 libxext6 mesa-vulkan-drivers openssl \
    && rm -rf /var/lib/apt/lists/* /tmp/attnd_*.deb \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin attnd \
    && install -d -o attnd -g attnd /var/cache/attnd /run/attnd
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
# For drivers' shader caches.
ENV XDG_CACHE_HOME=/var/cache/attnd
USER 10001:10001
# Mesa brings a software device, so this fails only if the build or the image lacks Vulkan.
RUN devices=$(attnctl devices) && test "${devices#0}" != "$devices"

EXPOSE 7411 7412
HEALTHCHECK --interval=10s --timeout=5s --start-period=2m \
    CMD ["attnctl", "--server=127.0.0.1:7413", "health"]
ENTRYPOINT ["attnd", "--listen=0.0.0.0:7411", "--metrics_listen=0.0.0.0:7412", "--health_listen=127.0.0.1:7413"]
CMD ["--tls_cert=/secrets/server/tls.crt", "--tls_key=/secrets/server/tls.key", "--tokens=/secrets/server/tokens"]
