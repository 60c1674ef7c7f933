{{- $component := list . "worker" }}
{{- $worker := .Values.worker }}
{{- $model := .Values.model }}
{{- if and .Values.withoutEngine $model.checkpoint }}
{{- fail "model.checkpoint needs Triton: set withoutEngine=false, or name the model in model.actor" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "remory.metadata" $component | nindent 2 }}
spec:
  {{- if not .Values.keda.worker.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "remory.selector" $component | nindent 6 }}
  template:
    {{- include "remory.pod" (append $component $worker) | nindent 4 }}
      {{- include "remory.spread" $component | nindent 6 }}
      serviceAccountName: {{ include "remory.serviceAccount" . | quote }}
      terminationGracePeriodSeconds: {{ add $worker.drainSeconds 60 }}
      containers:
        - name: worker
          {{- include "remory.image" (list . .Values.image.name "") | nindent 10 }}
          command: [celery, --quiet, --app, worker.app, worker]
          args:
            - --concurrency={{ int $worker.concurrency }}
            - --loglevel=INFO
            - --without-gossip
            - --without-mingle
            - --without-heartbeat
          env:
            {{- include "remory.secretVariable" (list "REMORY_SUMMARY_API_KEY" $worker.summary.existingSecret $worker.summary.key) | indent 12 }}
            {{- if .Values.withoutEngine }}
            {{- include "remory.secretVariable" (list "HF_TOKEN" $model.hubToken.existingSecret $model.hubToken.key) | indent 12 }}
            {{- include "remory.workerEnv" (list . (dict
              "REMORY_WITHOUT_ENGINE" true
              "REMORY_ACTOR" $model.actor
              "REMORY_ACTOR_REVISION" $model.actorRevision
              "REMORY_DRAIN_TIMEOUT_S" $worker.drainSeconds
            )) | indent 12 }}
            {{- else }}
            {{- /* The wait covers a replica that fails to start, and then the one that a rollback brings back. */}}
            {{- include "remory.workerEnv" (list . (dict
              "REMORY_TRITON_URL" (printf "dns:///%s:8001" (include "remory.name" (list . "triton")))
              "REMORY_ENGINE_WAIT_S" (add (mul 2 (add .Values.triton.startupSeconds .Values.triton.drainSeconds)) 600)
              "REMORY_DRAIN_TIMEOUT_S" $worker.drainSeconds
              "REMORY_EMBEDDER" $model.embedder
            )) | indent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 9100}
          {{- include "remory.httpProbes" "metrics" | nindent 10 }}
          resources: {{- toYaml $worker.resources | nindent 12 }}
          {{- include "remory.mounts" $worker | nindent 10 }}
      {{- include "remory.volumes" $worker | nindent 6 }}
