{{- if .Values.podDisruptionBudget.enabled }}
{{- range list (empty .Values.withoutEngine | ternary "triton" "") "worker" (ternary "gateway" "" .Values.gateway.enabled) | compact }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "remory.metadata" (list $ .) | nindent 2 }}
spec:
  # Not minAvailable, with which a single replica would block a node's drain for ever.
  maxUnavailable: 1
  {{- if semverCompare ">=1.27.0-0" $.Capabilities.KubeVersion.Version }}
  # Nor may a pod that never becomes ready, as on a node whose GPU is broken.
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    matchLabels: {{- include "remory.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
