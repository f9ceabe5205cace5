apiVersion: v2
name: clm
description: Keeps a fleet of Kubernetes clusters up to date
type: application
# Both are the version of the crates.
version: 0.2.1
appVersion: 0.2.1
kubeVersion: ">=1.29.0-0"
