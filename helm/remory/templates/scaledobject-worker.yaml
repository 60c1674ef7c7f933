{{- $scaling := .Values.keda.worker }}
{{- $series := include "remory.series" (list . "worker|sweeper") }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "keda.worker.minReplicas is above keda.worker.maxReplicas" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "remory.metadata" (list . "worker") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "remory.name" (list . "worker") }}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  # Without Prometheus, jobs must still be served.
  fallback:
    failureThreshold: 3
    replicas: {{ max 1 $scaling.minReplicas (min .Values.worker.replicas $scaling.maxReplicas) }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote .Values.keda.prometheusUrl }}
        # Not Celery's list, which holds only wake-up messages.
        query: {{ printf "max(remory_queue_depth{%s}) + max(remory_research_queue_depth{%s})" $series $series | quote }}
        threshold: {{ quote $scaling.jobsPerReplica }}
        # No series is a fault, and not an empty queue.
        ignoreNullValues: "false"
{{- end }}
