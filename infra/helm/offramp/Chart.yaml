apiVersion: v2
name: offramp
description: Offramp's resource definitions, roles and policy, and its optional Prometheus exporter
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
