{{- range list "worker" "sweeper" }}
---
apiVersion: v1
kind: Service
metadata: {{- include "remory.metadata" (list $ .) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "remory.selector" (list $ .) | nindent 4 }}
  ports:
    - {name: metrics, port: 9100, targetPort: metrics}
{{- end }}
