{{- if .Values.podDisruptionBudget.enabled }}
{{- range list "triton" "worker" (ternary "gateway" "" .Values.gateway.enabled) | compact }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "remory.metadata" (list $ .) | nindent 2 }}
spec:
  # Not minAvailable, with which a single replica would block a node's drain for ever.
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "remory.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
