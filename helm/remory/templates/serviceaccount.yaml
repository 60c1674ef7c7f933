{{- if .Values.serviceAccount.create }}
{{- $metadata := include "remory.metadata" (list . "identity") | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- set $metadata "name" (include "remory.serviceAccount" .) | toYaml | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
