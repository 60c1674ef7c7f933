{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $workers := dict "podSelector" (include "remory.anyOf" (list . (list "worker")) | fromYaml) }}
{{- $test := dict "podSelector" (include "remory.anyOf" (list . (list "test")) | fromYaml) }}
{{- $clients := dict "podSelector" (include "remory.anyOf" (list . (list "worker" "sweeper" "gateway" "test")) | fromYaml) }}
{{- /* For each component, the peers of each port. */}}
{{- $metrics := dict "metrics" $policy.metricsFrom }}
{{- $engineClients := list $workers }}
{{- if .Values.gateway.asksEngine }}
{{- $engineClients = append $engineClients (dict "podSelector" (include "remory.anyOf" (list . (list "gateway")) | fromYaml)) }}
{{- end }}
{{- $allowed := dict "triton" (merge (dict "grpc" $engineClients) $metrics) "worker" $metrics "sweeper" $metrics }}
{{- if .Values.withoutEngine }}
{{- $_ := unset $allowed "triton" }}
{{- end }}
{{- if and .Values.gateway.enabled $policy.gatewayFrom }}
{{- $_ := set $allowed "gateway" (dict "http" (concat $policy.gatewayFrom $policy.metricsFrom (list $test))) }}
{{- else if .Values.gateway.enabled }}
{{- $_ := set $allowed "gateway" (dict "http" "anyone") }}
{{- end }}
{{- range ternary (list "redis" "s3") list .Values.trial.enabled }}
{{- $_ := set $allowed . (dict . (list $clients)) }}
{{- end }}
{{- range $component, $ports := $allowed }}
{{- $rules := list }}
{{- range $port, $peers := $ports }}
{{- $rule := dict "ports" (list (dict "port" $port)) }}
{{- /* A rule without peers admits everyone, so an empty list must give no rule. */}}
{{- if $peers }}
{{- $rules = append $rules (kindIs "string" $peers | ternary $rule (merge (dict "from" $peers) $rule)) }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "remory.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "remory.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{- toYaml $rules | nindent 4 }}
{{- end }}
{{- end }}
