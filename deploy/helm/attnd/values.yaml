image:
  # Required: the repository to which you pushed the image that the Dockerfile builds.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each replica has its own KV cache. A client's connect_all finds all replicas by the Service's name.
replicas: 1

# The four sizes below are integers, and determine the pod's memory limit.
# See docs/operations/deploying.md.

# The KV cache on the device (--cache_size).
cacheGiB: 8
# With a GPU: a larger cache in the pod's memory, to which pages are offloaded (--host_cache_size).
# 0 disables offloading.
hostCacheGiB: 0
# The memory for the requests and replies of running calls (--queue_size).
queueGiB: 1
# An allowance for the program itself and for shared memory.
overheadGiB: 3
# The pod's CPU request and limit, and the server's --threads.
cpus: 4

gpu:
  # The GPU's resource name, such as nvidia.com/gpu, amd.com/gpu or gpu.intel.com/i915. If it is
  # empty, the server runs on the CPU.
  resource: ""
  # Whether the GPU uses the node's memory, so that the cache counts against the pod's memory limit.
  # Default: true for gpu.intel.com resources, and false for others.
  integrated: null
  # The RuntimeClass of NVIDIA's container runtime, if that is not the node's default runtime.
  runtimeClassName: ""
  # For AMD and Intel GPUs: the IDs of the groups that own /dev/dri/renderD* on the nodes.
  groups: []

tls:
  # A Secret with tls.crt and tls.key. If this is empty, the first install generates one.
  existingSecret: ""
  # Additional DNS names for a generated certificate.
  extraNames: []
  # For mutual TLS: a Secret whose ca.crt is the CA of the clients' certificates.
  clientCaSecret: ""
tokens:
  # A Secret whose `tokens` key is a token file. If this is empty, the first install generates one.
  existingSecret: ""

# How long running calls may take to finish after SIGTERM (--shutdown_timeout).
shutdownSeconds: 20
# Extra server flags, such as --models=/usr/share/attnd/models/llama-3-8b.json
extraArgs: []
# Entries of the container's `env`, such as { name: RADV_PERFTEST, value: nogttspill }.
extraEnv: []

disruptionBudget:
  maxUnavailable: 1

# A ServiceMonitor requires the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 5s
  labels: {}

clusterDomain: cluster.local
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
