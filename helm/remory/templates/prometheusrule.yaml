{{- if .Values.alerts.enabled }}
{{- $queue := include "remory.series" (list . "worker|sweeper") }}
{{- $triton := include "remory.series" (list . "triton") }}
{{- $gateway := include "remory.series" (list . "gateway") }}
{{- $where := printf "namespace: %q, release: %q" .Release.Namespace .Release.Name }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "remory.metadata" (list . "alerts") | nindent 2 }}
    {{- with .Values.alerts.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    # docs/operations.md says what to do about each.
    - name: remory
      rules:
        {{- if not .Values.withoutEngine }}
        - alert: RemoryEngineDown
          expr: absent(up{ {{- $triton -}} } == 1)
          for: 15m
          labels: {severity: critical, {{ $where }}}
          annotations:
            summary: No Triton replica answers, so jobs are waiting.
        {{- end }}
        - alert: RemoryRedisDown
          expr: max(remory_redis_up{ {{- $queue -}} }) == 0
          for: 2m
          labels: {severity: critical, {{ $where }}}
          annotations:
            summary: Redis does not answer, so new jobs are refused.
        - alert: RemorySweepsStopped
          expr: absent(sum(increase(remory_sweeps_total{ {{- $queue -}} }[10m])) > 0)
          for: 5m
          labels: {severity: critical, {{ $where }}}
          annotations:
            summary: No sweep has finished. S3 or Redis cannot be reached, or no worker or sweeper is running.
        - alert: RemoryJobsWaiting
          expr: max(remory_queue_oldest_age_seconds{ {{- $queue -}} }) > {{ int .Values.alerts.oldestJobSeconds }}
          for: 5m
          labels: {severity: warning, {{ $where }}}
          annotations:
            summary: A job has been unfinished for over {{ int .Values.alerts.oldestJobSeconds }} s.
        - alert: RemoryJobsFailing
          expr: >-
            sum(rate(remory_jobs_total{ {{- $queue }}, outcome="failed"}[15m]))
            / sum(rate(remory_jobs_total{ {{- $queue -}} }[15m])) > 0.1
          for: 10m
          labels: {severity: warning, {{ $where }}}
          annotations:
            summary: Over a tenth of jobs fail.
        {{- if not .Values.withoutEngine }}
        - alert: RemoryEngineOutOfMemory
          expr: sum(increase(remory_engine_out_of_memory_total{ {{- $triton -}} }[30m])) > 3
          labels: {severity: warning, {{ $where }}}
          annotations:
            summary: The engine keeps running out of device memory.
        {{- end }}
        {{- if .Values.gateway.enabled }}
        - alert: RemoryGatewayDown
          expr: absent(up{ {{- $gateway -}} } == 1)
          for: 5m
          labels: {severity: critical, {{ $where }}}
          annotations:
            summary: No gateway replica answers.
        - alert: RemoryGatewayErrors
          expr: >-
            sum(rate(remory_http_requests_total{ {{- $gateway }}, route!~"/healthz|/readyz|/metrics", status=~"5.."}[5m]))
            / sum(rate(remory_http_requests_total{ {{- $gateway }}, route!~"/healthz|/readyz|/metrics"}[5m])) > 0.05
          for: 10m
          labels: {severity: warning, {{ $where }}}
          annotations:
            summary: Over 5% of the gateway's requests fail.
        {{- end }}
{{- end }}
