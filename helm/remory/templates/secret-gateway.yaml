{{- $component := list . "gateway" }}
{{- if and .Values.gateway.enabled (not .Values.gateway.apiKeys.existingSecret) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "remory.name" $component)).data | default dict }}
{{- $key := get $kept "generated-key" | b64dec | default (randAlphaNum 40) }}
apiVersion: v1
kind: Secret
metadata: {{- include "remory.metadata" $component | nindent 2 }}
data:
  generated-key: {{ b64enc $key | quote }}
  {{ quote .Values.gateway.apiKeys.key }}: {{ dict $key "default" | toJson | b64enc | quote }}
{{- end }}
