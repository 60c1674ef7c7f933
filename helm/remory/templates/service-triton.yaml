{{- if not .Values.withoutEngine }}
apiVersion: v1
kind: Service
metadata: {{- include "remory.metadata" (list . "triton") | nindent 2 }}
spec:
  # Headless, so that its name gives every ready replica. A worker picks one of them anew for each job.
  clusterIP: None
  selector: {{- include "remory.selector" (list . "triton") | nindent 4 }}
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
{{- end }}
