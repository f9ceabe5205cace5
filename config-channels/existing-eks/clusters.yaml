# `clm import --aws-account ID --region REGION > clusters.yaml` writes this file from your account.
clusters:
  - id: example
    # The cluster's name in EKS.
    alias: example
    provider: existing-eks
    infrastructure_account: aws:111111111111
    region: eu-central-1
    channel: main
    environment: test
    lifecycle_status: ready
    node_pools:
      # The managed node group of this name.
      - {name: default, profile: managed}
# Keep this line last. It shows that the file is whole.
...
