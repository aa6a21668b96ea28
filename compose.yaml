# Runs attnd with TLS and token authentication, Prometheus and Grafana.
# See docs/operations/deploying.md.
name: attnd

x-hardened: &hardened
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# There is no `image` key, so Compose never pulls an image named attnd from a registry. The services
# that use this block share the layers of one build.
x-attnd: &attnd
  <<: *hardened
  build: .
  read_only: true
  tmpfs: [/tmp]

services:
  # Generates the certificate, token and Grafana password if they are missing, and then exits.
  secrets:
    <<: *attnd
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    entrypoint: []
    command: sh /secrets.sh /secrets attnd ${ATTND_HOSTS:-}
    healthcheck: { disable: true }
    volumes:
      - ./deploy/compose/secrets.sh:/secrets.sh:ro
      - server-secrets:/secrets/server
      - client-secrets:/secrets/client
      - grafana-secrets:/secrets/grafana

  attnd:
    <<: *attnd
    command:
      - --tls_cert=/secrets/server/tls.crt
      - --tls_key=/secrets/server/tls.key
      - --tokens=/secrets/server/tokens
      - --shared_memory=/run/attnd/memory.sock
      - --cache_size=${ATTND_CACHE_SIZE:-2GiB}
      - --shutdown_timeout=20s
      # The backend comes from FLAGS_backend, because an override file can change one environment
      # variable but can only replace `command` as a whole.
      - --fromenv=backend
    environment:
      FLAGS_backend: cpu
    ports: ["127.0.0.1:7411:7411", "127.0.0.1:7412:7412"]
    volumes:
      - server-secrets:/secrets/server:ro
      - socket:/run/attnd
      - shaders:/var/cache/attnd
    depends_on:
      secrets: { condition: service_completed_successfully }
    stop_grace_period: 25s
    restart: unless-stopped

  # A load generator that acts as a frontend. It connects by gRPC, and then switches to shared memory
  # through the Unix socket in the `socket` volume.
  load:
    <<: *attnd
    profiles: [load]
    entrypoint:
      - attnctl
      - --server=attnd:7411
      - --tls_ca=/secrets/client/ca.crt
      - --token_file=/secrets/client/token
    command:
      - --duration=24h
      - bench
      - decode-short,clients=4,rate=200
      - prefill-chunk,clients=1,rate=1
    healthcheck: { disable: true }
    # Without an init process, attnctl would be PID 1 and would ignore SIGTERM.
    init: true
    volumes:
      - client-secrets:/secrets/client:ro
      - socket:/run/attnd:ro
    depends_on:
      attnd: { condition: service_healthy }

  # vLLM on the attnd service, with an OpenAI-compatible API at http://127.0.0.1:8000/v1. That API has
  # no authentication, so vLLM listens only on loopback, and therefore uses the host's network.
  vllm:
    <<: *hardened
    profiles: [vllm]
    build: { context: ., dockerfile: deploy/vllm/Dockerfile }
    network_mode: host
    command:
      - ${VLLM_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=127.0.0.1
      - --max-model-len=-1
    environment:
      ATTND_SERVER: 127.0.0.1:7411
      ATTND_TLS_CA: /secrets/client/ca.crt
      ATTND_TOKEN_FILE: /secrets/client/token
    volumes:
      - client-secrets:/secrets/client:ro
      - socket:/run/attnd:ro
      - vllm:/var/cache/vllm
    depends_on:
      attnd: { condition: service_healthy }
    # vLLM exits if attnd restarts, because its block pool is then lost.
    restart: unless-stopped

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.17.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - ./deploy/compose/targets.yml:/etc/prometheus/targets.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    <<: *hardened
    image: grafana/grafana:13.3.2
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /secrets/grafana/password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/attnd/dashboards/service.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      ATTND_DASHBOARDS: /etc/attnd/dashboards
      PROMETHEUS_URL: http://prometheus:9090
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/attnd/dashboards:ro
      - grafana-secrets:/secrets/grafana:ro
      - grafana:/var/lib/grafana
    depends_on:
      secrets: { condition: service_completed_successfully }
    restart: unless-stopped

volumes:
  server-secrets:
  client-secrets:
  grafana-secrets:
  socket:
  shaders:
  vllm:
  prometheus:
  grafana:
