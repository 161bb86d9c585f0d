{{/* These take a dict: `root`, and a part's `name` and `own` values. */}}

{{- define "callmesh.name" -}}
{{ printf "%s-%s" .root.Release.Name .name | lower | replace "_" "-" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "callmesh.selector" -}}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/name: callmesh
app.kubernetes.io/component: {{ .name | quote }}
{{- end }}

{{- define "callmesh.metadata" -}}
name: {{ include "callmesh.name" . | quote }}
labels:
  {{- include "callmesh.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* The defaults, overridden by the part's own values. Its secrets come after theirs, and so win. */}}
{{- define "callmesh.settings" -}}
{{- $defaults := .root.Values.defaults }}
{{- $settings := mergeOverwrite (deepCopy $defaults) (deepCopy .own) }}
{{- set $settings "secrets" (concat $defaults.secrets (.own.secrets | default list)) | toYaml }}
{{- end }}

{{- define "callmesh.pod" -}}
{{- $settings := include "callmesh.settings" . | fromYaml -}}
# Or a Service named callmesh-x would set variables that begin with CALLMESH_.
enableServiceLinks: false
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ add $settings.grace 20 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $settings $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
volumes:
  - {name: tmp, emptyDir: {sizeLimit: 4Gi}}
  {{- if $settings.target }}
  - {{ merge (dict "name" "state") ($settings.stateVolume | default (dict "emptyDir" dict)) | toJson }}
  {{- end }}
  {{- with $settings.kafkaFiles }}
  - {name: kafka-files, secret: {secretName: {{ quote . }}}}
  {{- end }}
  {{- with $settings.tokensSecret }}
  - {name: tokens, secret: {secretName: {{ quote . }}}}
  {{- end }}
  {{- range $settings.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Also takes `command`. */}}
{{- define "callmesh.container" -}}
{{- $values := .root.Values }}
{{- $settings := include "callmesh.settings" . | fromYaml }}
{{- $env := dict
  "CALLMESH_BROKERS" (required "set kafka.brokers" $values.kafka.brokers)
  "CALLMESH_NAMESPACE" $values.namespace
  "CALLMESH_PARTITIONS" $values.partitions
  "CALLMESH_CREATE_TOPICS" (not $values.provision.enabled)
  "CALLMESH_GRACE" $settings.grace }}
{{- if $settings.target }}
{{- $_ := set $env "CALLMESH_STATE_DIR" "/opt/callmesh/state" }}
{{- end }}
{{- range $property, $value := $values.kafka.properties }}
{{- $_ := set $env (printf "CALLMESH_KAFKA_%s" ($property | upper | replace "." "_")) $value }}
{{- end }}
{{- range $variable, $value := $settings.env }}
{{- $_ := set $env $variable (tpl (include "callmesh.text" $value) $.root) }}
{{- end -}}
name: {{ .name | lower | replace "_" "-" | quote }}
image: {{ required "set defaults.image" $settings.image | quote }}
imagePullPolicy: {{ $settings.imagePullPolicy }}
command: {{ toJson .command }}
env:
  {{- range $variable, $value := $env }}
  - {name: {{ quote $variable }}, value: {{ include "callmesh.text" $value | toJson }}}
  {{- end }}
{{- with $settings.secrets }}
envFrom:
  {{- range . }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
{{- end }}
resources: {{ toJson $settings.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if $settings.target }}
  - {name: state, mountPath: /opt/callmesh/state}
  {{- end }}
  {{- if $settings.kafkaFiles }}
  - {name: kafka-files, mountPath: /etc/kafka, readOnly: true}
  {{- end }}
  {{- if $settings.tokensSecret }}
  - {name: tokens, mountPath: /etc/gateway, readOnly: true}
  {{- end }}
  {{- range $settings.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Takes a value. Helm would print 1000000 as 1e+06. */}}
{{- define "callmesh.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* Also takes `command`, `port`, `portName`, `readyPath` and `scaled`. */}}
{{- define "callmesh.deployment" -}}
{{- $settings := include "callmesh.settings" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "callmesh.metadata" . | nindent 2 }}
spec:
  {{- if not .scaled }}
  replicas: {{ $settings.replicas }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "callmesh.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "callmesh.selector" . | nindent 8 }}
      annotations:
        {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .port) }}
        {{- merge $settings.podAnnotations (eq .portName "metrics" | ternary $scrape dict) | toYaml | nindent 8 }}
    spec:
      {{- include "callmesh.pod" . | nindent 6 }}
      containers:
        - {{ include "callmesh.container" . | indent 10 | trim }}
          ports:
            - {name: {{ .portName }}, containerPort: {{ .port }}}
          startupProbe:
            httpGet: {path: /healthz, port: {{ .portName }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: {{ .portName }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: {{ .readyPath }}, port: {{ .portName }}}
            periodSeconds: 5
            timeoutSeconds: 5
{{- end }}

{{/* Also takes `port`. */}}
{{- define "callmesh.service" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "callmesh.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "callmesh.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .port }}, targetPort: http}
{{- end }}
