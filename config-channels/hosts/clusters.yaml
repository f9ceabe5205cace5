# `clm import --profile os-patch > clusters.yaml` writes this file from your kubeconfig.
clusters:
  # The id is also the name of the cluster's context in --kubeconfig, unless the item kubeconfig_context gives another.
  - id: example
    provider: kubernetes
    channel: main
    environment: test
    lifecycle_status: ready
    node_pools:
      - name: hosts
        profile: os-patch
        config_items:
          node_selector: kubernetes.io/os=linux
# Keep this line last. It shows that the file is whole.
...
