{{- define "clm.name" -}}
{{- $usual := ternary .Release.Name (printf "%s-clm" .Release.Name) (contains "clm" .Release.Name) -}}
{{- .Values.fullnameOverride | default $usual -}}
{{- end -}}

{{- define "clm.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "clm.name" .) -}}
{{- end -}}

{{- define "clm.selector" -}}
app.kubernetes.io/name: clm
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "clm.labels" -}}
{{ include "clm.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "clm.scheme" -}}
{{- if .Values.tlsSecret }}https{{ else }}http{{ end -}}
{{- end -}}

{{- define "clm.image" -}}
{{- with .Values.image -}}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* The file that each entry of .Values.secrets becomes. clm looks for the two bearer tokens by these names. */}}
{{- define "clm.secretFiles" -}}
kubeconfig: kubeconfig
sshKey: ssh-key
gitConfig: gitconfig
registryToken: cluster-registry-rw-token-secret
clusterToken: cluster-rw-token-secret
apiToken: api-token
webhookSecret: webhook-secret
notifyUrl: notify-url
sopsAgeKey: age-key
helmRepositories: helm-repositories.yaml
helmRegistries: helm-registries.json
{{- end -}}

{{/* Names everything that is missing at once. */}}
{{- define "clm.check" -}}
{{- $faults := list -}}
{{- with .Values -}}
{{- if not .image.repository -}}
{{- $faults = append $faults "Set image.repository to where you keep clm's image." -}}
{{- end -}}
{{- if ne (len (compact (list .registry.file .registry.git .registry.url))) 1 -}}
{{- $faults = append $faults "Give exactly one registry: --set-file registry.file=clusters.yaml, registry.git or registry.url." -}}
{{- end -}}
{{- if and .policy .policyInGit -}}
{{- $faults = append $faults "Give policy or policyInGit, not both." -}}
{{- end -}}
{{- if and .registry.url (not .secrets.registryToken.name) (not .extraEnv) (not .extraArgs) -}}
{{- $faults = append $faults "Set secrets.registryToken.name: a REST registry needs a token." -}}
{{- end -}}
{{- if not .configSources -}}
{{- $faults = append $faults "Give configSources, such as [{name: main, url: 'git@example.org:ops/channel.git'}]." -}}
{{- end -}}
{{- range .configSources -}}
{{- if regexMatch "^[a-z+]+://[^/@]*:[^/@]*@|^https?://.*[?]" .url -}}
{{- $faults = append $faults (printf "Move the password or the query of the config source %s to secrets.gitConfig." .name) -}}
{{- end -}}
{{- end -}}
{{- if and .secrets.sshKey.name (not .knownHosts) -}}
{{- $faults = append $faults "Set knownHosts: with secrets.sshKey, git refuses a host that it does not know." -}}
{{- end -}}
{{- if not (or .serviceAccount.create .serviceAccount.name) -}}
{{- $faults = append $faults "Set serviceAccount.name, since serviceAccount.create is off." -}}
{{- end -}}
{{- end -}}
{{- if $faults -}}
{{- fail (printf "\n- %s" (join "\n- " $faults)) -}}
{{- end -}}
{{- end -}}
