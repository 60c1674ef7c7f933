{{- $component := list . "sweeper" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "remory.metadata" $component | nindent 2 }}
spec:
  # Workers take turns with it at every chore, so one is enough.
  replicas: 1
  selector:
    matchLabels: {{- include "remory.selector" $component | nindent 6 }}
  template:
    {{- include "remory.pod" (append $component .Values.worker) | nindent 4 }}
      serviceAccountName: {{ include "remory.serviceAccount" . | quote }}
      containers:
        - name: sweeper
          {{- include "remory.image" (list . .Values.image.name "") | nindent 10 }}
          command: [python3, -m, worker.sweeper]
          env: {{- include "remory.workerEnv" (list . dict) | indent 12 }}
          ports:
            - {name: metrics, containerPort: 9100}
          {{- include "remory.httpProbes" "metrics" | nindent 10 }}
          resources: {{- toYaml .Values.sweeper.resources | nindent 12 }}
          {{- include "remory.mounts" .Values.worker | nindent 10 }}
      {{- include "remory.volumes" .Values.worker | nindent 6 }}
