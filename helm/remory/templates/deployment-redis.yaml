{{- $component := list . "redis" }}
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
        - name: redis
          image: {{ quote .Values.trial.redis.image }}
          {{- include "remory.containerSecurity" . | nindent 10 }}
          command: [redis-server, /etc/redis/redis.conf]
          args: [--bind, 0.0.0.0, --port, "6379", --dir, /data, --appendonly, "yes", --maxmemory-policy, noeviction]
          env: {{- include "remory.secretVariable" (list "REDISCLI_AUTH" $secret "redis-password") | indent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [redis-cli, -e, -p, "6379", ping]}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
          resources: {{- toYaml .Values.trial.redis.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/redis, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ include "remory.name" $component }}}
        - name: config
          secret:
            secretName: {{ $secret }}
            items:
              - {key: redis.conf, path: redis.conf}
{{- end }}
