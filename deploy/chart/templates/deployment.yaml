{{- include "clm.check" . -}}
{{- $files := include "clm.secretFiles" . | fromYaml -}}
{{- $mounted := dict "tls" .Values.tlsSecret "gates" .Values.gateSecret -}}
{{- $secrets := dict -}}
{{- range $purpose, $secret := .Values.secrets -}}
{{- if $secret.name }}{{ $_ := set $secrets $purpose $secret }}{{ end -}}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "clm.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "clm.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "clm.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "clm.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "clm.serviceAccount" . }}
      # A Service named clm would fill the environment with CLM_ variables.
      enableServiceLinks: false
      # A request to AWS that has been sent is let finish, which can take 90 seconds.
      terminationGracePeriodSeconds: 100
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key, $value := pick .Values "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "clm.selector" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - name: clm
          image: {{ include "clm.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --lease={{ .Release.Namespace }}/{{ include "clm.name" . }}
            - --fleet={{ .Values.fleet }}
            - --listen=:9090
            - --workdir=/var/lib/clm/work
            - --credentials-dir=/etc/clm/secrets
            {{- $registry := .Values.registry.url | default "/etc/clm/config/clusters.yaml" }}
            {{- with .Values.registry.git }}{{ $registry = printf "git:%s" . }}{{ end }}
            - {{ printf "--registry=%s" $registry | quote }}
            {{- range .Values.configSources }}
            - {{ printf "--config-source=%s:git:%s" .name .url | quote }}
            {{- end }}
            - --concurrent-updates={{ .Values.concurrentUpdates }}
            - --interval={{ .Values.interval }}
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.policy }}
            - --rollout-policy=/etc/clm/config/policy.yaml
            {{- else if .Values.policyInGit }}
            - {{ printf "--rollout-policy=git:%s" .Values.policyInGit | quote }}
            {{- end }}
            {{- if .Values.openStatus }}
            - --open-status
            {{- end }}
            {{- if .Values.tlsSecret }}
            - --tls-cert-file=/etc/clm/tls/tls.crt
            - --tls-key-file=/etc/clm/tls/tls.key
            {{- end }}
            {{- if .Values.initState }}
            - --init-state
            {{- end }}
            {{- with .Values.assumedRole }}
            - {{ printf "--assumed-role=%s" . | quote }}
            {{- end }}
            {{- range $purpose, $flag := dict
              "kubeconfig" "kubeconfig" "sshKey" "ssh-private-key-path" "apiToken" "api-token-file"
              "webhookSecret" "webhook-secret-file" "notifyUrl" "notify-url-file" }}
            {{- if hasKey $secrets $purpose }}
            - --{{ $flag }}=/etc/clm/secrets/{{ get $files $purpose }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # The node that clm runs on is replaced last.
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # A standby forwards the status page and the API to this address of the leader's.
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: HOME
              value: /var/lib/clm
            {{- if .Values.knownHosts }}
            - name: GIT_SSH_COMMAND
              value: ssh -o UserKnownHostsFile=/etc/clm/config/known_hosts
            {{- end }}
            {{- range $purpose, $variable := dict
              "gitConfig" "GIT_CONFIG_GLOBAL" "sopsAgeKey" "SOPS_AGE_KEY_FILE"
              "helmRepositories" "HELM_REPOSITORY_CONFIG" "helmRegistries" "HELM_REGISTRY_CONFIG" }}
            {{- if hasKey $secrets $purpose }}
            - name: {{ $variable }}
              value: /etc/clm/secrets/{{ get $files $purpose }}
            {{- end }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 9090}
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ include "clm.scheme" . | upper }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ include "clm.scheme" . | upper }}}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          # Whole folders, since the kubelet does not refresh a file that is mounted by subPath.
          volumeMounts:
            - {name: work, mountPath: /var/lib/clm}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/clm/config, readOnly: true}
            {{- if $secrets }}
            - {name: secrets, mountPath: /etc/clm/secrets, readOnly: true}
            {{- end }}
            {{- range $name, $secret := $mounted }}{{ if $secret }}
            - {name: {{ $name }}, mountPath: /etc/clm/{{ $name }}, readOnly: true}
            {{- end }}{{ end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: work
          emptyDir: {sizeLimit: {{ .Values.workdirSizeLimit | quote }}}
        - name: tmp
          emptyDir: {}
        - name: config
          secret: {secretName: {{ include "clm.name" . }}-config}
        {{- if $secrets }}
        - name: secrets
          projected:
            defaultMode: 288 # 0440
            sources:
              {{- range $purpose, $secret := $secrets }}
              - secret:
                  name: {{ quote $secret.name }}
                  items: [{key: {{ quote $secret.key }}, path: {{ get $files $purpose }}}]
              {{- end }}
        {{- end }}
        {{- range $name, $secret := $mounted }}{{ if $secret }}
        - name: {{ $name }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 288}
        {{- end }}{{ end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
