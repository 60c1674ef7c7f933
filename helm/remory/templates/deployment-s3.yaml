{{- $component := list . "s3" }}
{{- $secret := include "remory.name" (list . "trial") }}
{{- if .Values.trial.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "remory.metadata" $component | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "remory.selector" $component | nindent 6 }}
  template:
    {{- include "remory.pod" (append $component dict) | nindent 4 }}
      containers:
        - name: s3
          image: {{ quote .Values.trial.s3.image }}
          {{- include "remory.containerSecurity" . | nindent 10 }}
          command: [sh, -c]
          # On a single drive a folder is a bucket, so ours exists before the first request.
          # The image's entry point knows its program's name. Some builds of MinIO have only the program.
          args:
            - |
              set -e
              mkdir -p /data/remory
              program=$(command -v docker-entrypoint.sh || echo minio)
              exec "$program" server --quiet --certs-dir /tmp/certs --address 0.0.0.0:9000 /data
          env:
            {{- include "remory.secretVariable" (list "MINIO_ROOT_USER" $secret "access-key-id") | indent 12 }}
            {{- include "remory.secretVariable" (list "MINIO_ROOT_PASSWORD" $secret "secret-access-key") | indent 12 }}
            {{- include "remory.variables" (dict "HOME" "/tmp" "MINIO_BROWSER" "off" "MINIO_UPDATE" "off" "MINIO_CALLHOME_ENABLE" "off") | indent 12 }}
          ports:
            - {name: s3, containerPort: 9000}
          readinessProbe:
            httpGet: {path: /minio/health/cluster, port: s3}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /minio/health/live, port: s3}
            periodSeconds: 30
            timeoutSeconds: 10
          resources: {{- toYaml .Values.trial.s3.resources | nindent 12 }}
          {{- include "remory.mounts" dict | nindent 10 }}
            - {name: data, mountPath: /data}
      {{- include "remory.volumes" dict | nindent 6 }}
        - name: data
          persistentVolumeClaim: {claimName: {{ include "remory.name" $component }}}
{{- end }}
