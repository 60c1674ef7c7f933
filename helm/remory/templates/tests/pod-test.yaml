{{- $worker := .Values.worker }}
{{- $metadata := include "remory.metadata" (list . "test") | fromYaml }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
apiVersion: v1
kind: Pod
metadata:
  {{- merge $metadata (dict "labels" $worker.podLabels "annotations" (merge $hook $worker.podAnnotations)) | toYaml | nindent 2 }}
spec:
  {{- include "remory.podSpec" (list . $worker) | nindent 2 }}
  serviceAccountName: {{ include "remory.serviceAccount" . | quote }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "remory.image" (list . .Values.image.name "") | nindent 6 }}
      command: [python3, -m, worker.smoke]
      {{- if .Values.gateway.enabled }}
      args:
        - --gateway=http://{{ include "remory.name" (list . "gateway") }}:{{ .Values.gateway.service.port }}
      {{- end }}
      env: {{- include "remory.workerEnv" (list . dict) | indent 8 }}
      resources: {{- toYaml .Values.sweeper.resources | nindent 8 }}
      {{- include "remory.mounts" $worker | nindent 6 }}
  {{- include "remory.volumes" $worker | nindent 2 }}
