{{- if .Values.gateway.enabled }}
apiVersion: v1
kind: Service
metadata: {{- include "remory.metadata" (list . "gateway") | nindent 2 }}
  {{- with .Values.gateway.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector: {{- include "remory.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.gateway.service.port }}, targetPort: http}
{{- end }}
