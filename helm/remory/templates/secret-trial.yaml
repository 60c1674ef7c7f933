{{- $component := list . "trial" }}
{{- if .Values.trial.enabled }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "remory.name" $component)).data | default dict }}
{{- $password := get $kept "redis-password" | b64dec | default (randAlphaNum 40) }}
apiVersion: v1
kind: Secret
metadata: {{- include "remory.metadata" $component | nindent 2 }}
data:
  redis-password: {{ b64enc $password | quote }}
  redis-url: {{ printf "redis://:%s@%s:6379/0" $password (include "remory.name" (list . "redis")) | b64enc | quote }}
  redis.conf: {{ printf "requirepass %s\n" $password | b64enc | quote }}
  access-key-id: {{ get $kept "access-key-id" | default (randAlphaNum 20 | b64enc) | quote }}
  secret-access-key: {{ get $kept "secret-access-key" | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
