{{- $scaling := .Values.keda.triton }}
{{- if $scaling.enabled }}
{{- if .Values.withoutEngine }}
{{- fail "keda.triton.enabled has nothing to scale, since withoutEngine is true" }}
{{- end }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "keda.triton.minReplicas is above keda.triton.maxReplicas" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "remory.metadata" (list . "triton") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "remory.name" (list . "triton") }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      # A replica takes minutes to load, so they come one at a time and go slowly.
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 120
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
        scaleDown:
          stabilizationWindowSeconds: 1800
          policies:
            - {type: Pods, value: 1, periodSeconds: 600}
  # Calls queue inside the engine, so Triton's own queue time stays near zero.
  triggers:
    {{- range $kind, $threshold := dict "queue" $scaling.waitingCallsPerReplica "busy" $scaling.busyShare }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $.Values.keda.prometheusUrl }}
        query: {{ printf "sum(rate(remory_engine_%s_seconds_total{%s}[5m]))" $kind (include "remory.series" (list $ "triton")) | quote }}
        threshold: {{ quote $threshold }}
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
