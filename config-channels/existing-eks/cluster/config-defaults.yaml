# README.md describes each item. While they are empty, no version changes.
kubernetes_version: ""
ami_release_version: ""

drain_surge: "true"
