{{/* Short enough for any component's suffix, and fit for a Service, whose name can hold no dot. */}}
{{- define "remory.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-remory" .Release.Name) (contains "remory" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "remory.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (ternary (include "remory.fullname" .) "default" .Values.serviceAccount.create) -}}
{{- end }}

{{/* The next four take (list $ component). */}}
{{- define "remory.name" -}}
{{- include "remory.fullname" (first .) }}-{{ last . }}
{{- end }}

{{- define "remory.selector" -}}
app.kubernetes.io/name: remory
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* It ends inside the labels, so that more may follow. */}}
{{- define "remory.metadata" -}}
{{- $root := first . -}}
name: {{ include "remory.name" . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "remory.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* PromQL labels for the pods of a component, or of several with `|` between them. */}}
{{- define "remory.series" -}}
namespace="{{ (first .).Release.Namespace }}", job=~"{{ include "remory.fullname" (first .) }}-({{ last . }})"
{{- end }}

{{/* Takes (list $ components). Selects the pods or Services of several components. */}}
{{- define "remory.anyOf" -}}
matchLabels:
  app.kubernetes.io/name: remory
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (last .) }}}
{{- end }}

{{- /* A claim's access mode cannot change, so each has a claim of its own. */}}
{{- define "remory.cacheClaim" -}}
{{- ternary "shared" "triton" (eq .Values.triton.cache.accessMode "ReadWriteMany") }}
{{- end }}
