apiVersion: v2
name: remory
description: Context compaction for long-running LLM agents, with learned soft-token memory
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
