{{- with .Values.provision }}
{{- if .enabled }}
{{- $job := . }}
{{- $part := dict "root" $ "name" "provision" "own" $job }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "callmesh.metadata" $part | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  activeDeadlineSeconds: 600
  template:
    spec:
      restartPolicy: Never
      {{- include "callmesh.pod" $part | nindent 6 }}
      # One for each service, since it takes that service's image and settings to import it.
      initContainers:
        {{- range $name, $own := $.Values.services }}
        {{- if $own }}
        {{- $both := mergeOverwrite (pick $own "image" "env" | deepCopy) (deepCopy $job) }}
        {{- $_ := set $both "secrets" (concat ($own.secrets | default list) ($job.secrets | default list)) }}
        {{- $command := list "callmesh" "topics" "provision" $own.target }}
        {{- if $job.upgrade }}{{ $command = append $command "--upgrade" }}{{ end }}
        - {{ dict "root" $ "name" $name "own" $both "command" $command | include "callmesh.container" | indent 10 | trim }}
        {{- end }}
        {{- end }}
      containers:
        - {{ set $part "command" (list "callmesh" "topics" "provision") | include "callmesh.container" | indent 10 | trim }}
{{- end }}
{{- end }}
