apiVersion: v2
name: inferenceflow
description: Batch inference with deadlines. Its control plane, and GPU workers that scale to zero.
version: 0.1.0
kubeVersion: ">=1.28.0-0"
