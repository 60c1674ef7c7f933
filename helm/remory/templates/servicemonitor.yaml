{{- $monitor := .Values.serviceMonitor }}
{{- if $monitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "remory.metadata" (list . "metrics") | nindent 2 }}
    {{- with $monitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector: {{- include "remory.anyOf" (list . (list "triton" "worker" "sweeper" "gateway")) | nindent 4 }}
  endpoints:
    {{- range list "metrics" "http" }}
    - {port: {{ . }}, path: /metrics, interval: {{ quote $monitor.interval }}}
    {{- end }}
{{- end }}
