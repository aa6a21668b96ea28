apiVersion: v2
name: attnd
description: A gRPC service that holds a KV cache and computes attention
version: 0.1.0
appVersion: 0.1.0
# gRPC probes require Kubernetes 1.24.
kubeVersion: ">=1.24.0-0"
