{{- if .Values.trial.enabled }}
{{- range $name, $port := dict "redis" 6379 "s3" 9000 }}
---
{{ include "remory.claim" (list $ $name (get $.Values.trial $name).size $.Values.trial.storageClass "ReadWriteOnce") }}
---
apiVersion: v1
kind: Service
metadata: {{- include "remory.metadata" (list $ $name) | nindent 2 }}
spec:
  selector: {{- include "remory.selector" (list $ $name) | nindent 4 }}
  ports:
    - {name: {{ $name }}, port: {{ $port }}, targetPort: {{ $name }}}
{{- end }}
{{- end }}
