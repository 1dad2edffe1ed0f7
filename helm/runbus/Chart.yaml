apiVersion: v2
name: runbus
description: Hosts AI-agent runs on NATS, as verified, stored and resumable AG-UI streams.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for the preStop sleep
