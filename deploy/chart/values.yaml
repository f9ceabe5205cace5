# Needed: image.repository, one of registry.file, registry.git and registry.url, and configSources.

image:
  repository: ""
  # The chart's appVersion by default.
  tag: ""
  # sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

registry:
  # The text of a clusters.yaml: --set-file registry.file=clusters.yaml
  # It is text so that Helm does not turn 1.10 into 1.1. A change needs no restart.
  file: ""
  # BRANCH:PATH of a clusters.yaml in the config source, such as main:clusters.yaml
  git: ""
  # The address of a REST registry, whose token is secrets.registryToken.
  url: ""

# Git repositories, such as {name: main, url: "git@example.org:ops/channel.git"}.
# The URL shows in the pod's arguments, so a password belongs in secrets.gitConfig.
configSources: []

# The lines of known_hosts for git over SSH.
knownHosts: ""

# The text of a rollout policy: --set-file policy=policy.yaml
policy: ""
# Or BRANCH:PATH of one in the config source, such as main:policy.yaml
policyInGit: ""
# After the state is lost, take over the clusters that it managed; its halts no longer hold. Turn it off again
# afterwards. A first installation does not need it.
initState: false

# The name of the IAM role to assume in each cluster's account.
assumedRole: ""
concurrentUpdates: 1
interval: 10m
logFormat: json
# Releases with the same fleet and namespace share their proofs and halts.
fleet: default
# Let anyone who can reach the pods read the status page and the API with no token.
openStatus: false
# The name of a Secret with tls.crt and tls.key. The port then speaks HTTPS, also for the probes and the metrics.
tlsSecret: ""
# The name of a Secret whose keys become files in /etc/clm/gates, for the gates' token_file and password_file.
gateSecret: ""
# Any other flag of clm controller, such as --drain-timeout=24h.
extraArgs: []

# Each is a key of a Secret that you make, and is used once it has a name. The chart holds no secret.
secrets:
  # Contexts for the managed clusters. With it, every cluster is reached this way, also one on EKS.
  kubeconfig: {name: "", key: kubeconfig}
  # The private key for git over SSH. It needs knownHosts.
  sshKey: {name: "", key: ssh-privatekey}
  # A git configuration file, for credentials over HTTPS.
  gitConfig: {name: "", key: gitconfig}
  # Bearer tokens for a REST registry, and for API servers that are reached without EKS or a kubeconfig.
  registryToken: {name: "", key: registry-token}
  clusterToken: {name: "", key: cluster-token}
  # One token, or lines of NAME ROLE TOKEN. The status page, the API and orders need one.
  apiToken: {name: "", key: api-token}
  # The secret of the push webhook.
  webhookSecret: {name: "", key: webhook-secret}
  # The address that notices are posted to.
  notifyUrl: {name: "", key: notify-url}
  # The age keys that decrypt SOPS files. For KMS, the service account's role is used.
  sopsAgeKey: {name: "", key: age-key}
  # The logins for private charts: Helm's repositories.yaml, and its registry/config.json for OCI.
  helmRepositories: {name: "", key: repositories.yaml}
  helmRegistries: {name: "", key: .dockerconfigjson}

# The name of the objects, the Lease and the state's main ConfigMap. By default the release's, with -clm unless it has
# clm in it. A new name starts with no state, which the controller takes for a loss.
fullnameOverride: ""
replicas: 2

serviceAccount:
  create: true
  # The chart's name for its objects by default.
  name: ""
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

rbac:
  # The Role for the Lease and the state. It can read and update every ConfigMap in the namespace.
  create: true

service:
  port: 9090
  annotations: {}

networkPolicy:
  enabled: true
  # Who may reach the port besides the replicas themselves, as in a NetworkPolicy. Add your ingress controller if it
  # brings webhooks. Probes and port-forward need no rule.
  from:
    - podSelector: {}
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}

podDisruptionBudget:
  enabled: true

# Both need the Prometheus operator's definitions.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
  # With tlsSecret, how Prometheus checks the certificate, such as {serverName: clm.example.org}.
  tlsConfig: {}
prometheusRule:
  # The rules cover every release that Prometheus scrapes, so one release is enough.
  enabled: false
  labels: {}

resources:
  requests: {cpu: 100m, memory: 256Mi}
  limits: {memory: 1Gi}
# The room for the git mirrors and the fetched charts.
workdirSizeLimit: 2Gi

podSecurityContext:
  runAsNonRoot: true
  # The image's user. ssh refuses to run as one that /etc/passwd lacks.
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# By default the replicas prefer different nodes and zones.
topologySpreadConstraints: []

extraEnv: []
extraVolumes: []
extraVolumeMounts: []
