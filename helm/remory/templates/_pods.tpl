{{/* Takes (list $ component values). It ends inside the pod's spec, which the caller goes on with. */}}
{{- define "remory.pod" -}}
{{- $root := index . 0 -}}
{{- $values := index . 2 -}}
metadata:
  labels:
    {{- merge (include "remory.selector" (initial .) | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "remory.podSpec" (list $root $values) | nindent 2 }}
{{- end }}

{{/* Takes (list $ values). */}}
{{- define "remory.podSpec" -}}
{{- $root := first . -}}
automountServiceAccountToken: false
# Kubernetes would set REMORY_* variables for Services whose names begin with "remory".
enableServiceLinks: false
# A first process ignores SIGTERM until it has a handler, and reaps no orphans. With this, ours is not the first.
shareProcessNamespace: true
securityContext: {{- toYaml $root.Values.podSecurityContext | nindent 2 }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $field }}: {{- toYaml $value | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{- define "remory.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes (list $ name tag). */}}
{{- define "remory.image" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $repository := list (trimSuffix "/" $image.registry) (index . 1) | compact | join "/" -}}
image: {{ printf "%s:%s" $repository (last . | default $image.tag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{ include "remory.containerSecurity" . }}
{{- end }}

{{/* The next two take a component's values, and end inside their lists. */}}
{{- define "remory.mounts" -}}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- with .extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "remory.volumes" -}}
volumes:
  - {name: tmp, emptyDir: {}}
  {{- with .extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Takes the port's name. Liveness allows for the minute that a worker may take to find Redis again. */}}
{{- define "remory.httpProbes" -}}
startupProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  periodSeconds: 3
  timeoutSeconds: 3
  failureThreshold: 100
readinessProbe:
  httpGet: {path: /readyz, port: {{ . }}}
  periodSeconds: 10
  timeoutSeconds: 10
livenessProbe:
  httpGet: {path: /healthz, port: {{ . }}}
  periodSeconds: 30
  timeoutSeconds: 25
  failureThreshold: 5
{{- end }}

{{/* Takes (list $ component). A node that is lost should not take every replica with it. */}}
{{- define "remory.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "remory.selector" . | nindent 8 }}
{{- end }}

{{/* Takes (list $ component size storageClass accessMode). */}}
{{- define "remory.claim" -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "remory.metadata" (slice . 0 2) | nindent 2 }}
spec:
  accessModes: [{{ index . 4 }}]
  {{- with index . 3 }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ index . 2 | quote }}
{{- end }}
