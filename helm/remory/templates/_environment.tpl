{{/*
Settings stand in each pod's own spec, and not in a ConfigMap. A change then rolls just the pods that it concerns, and an
old pod that restarts during a rollout keeps its old settings.
*/}}

{{/* Takes a dict, and leaves out what is empty. JSON keeps a large number from being written as 1e+06. */}}
{{- define "remory.variables" -}}
{{- range $name, $value := . }}
{{- if not (or (kindIs "invalid" $value) (eq (toString $value) "")) }}
- name: {{ $name }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list variable secret key). */}}
{{- define "remory.secretVariable" -}}
{{- if and (index . 1) (index . 2) }}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end }}
{{- end }}

{{/* Takes (list defaults values). A component's own settings and extra variables win. */}}
{{- define "remory.componentEnv" -}}
{{- $variables := first . -}}
{{- range $name, $value := (last .).settings }}{{ $_ := set $variables $name $value }}{{ end -}}
{{- range (last .).extraEnv }}{{ $_ := unset $variables .name }}{{ end -}}
{{- include "remory.variables" $variables }}
{{- with (last .).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "remory.storageEnv" -}}
{{- $redis := .Values.redis -}}
{{- $s3 := .Values.s3 -}}
{{- if .Values.trial.enabled -}}
{{- $secret := include "remory.name" (list . "trial") -}}
{{- $redis = dict "existingSecret" $secret "urlKey" "redis-url" -}}
{{- $s3 = dict "existingSecret" $secret "accessKeyIdKey" "access-key-id" "secretAccessKeyKey" "secret-access-key" -}}
{{- $endpoint := printf "http://%s:9000" (include "remory.name" (list . "s3")) -}}
{{- $s3 = merge $s3 (dict "bucket" "remory" "region" "us-east-1" "endpointUrl" $endpoint) -}}
{{- end -}}
{{- include "remory.secretVariable" (list "REMORY_REDIS_URL" $redis.existingSecret $redis.urlKey) }}
{{- include "remory.secretVariable" (list "REMORY_REDIS_SENTINEL_PASSWORD" $redis.existingSecret $redis.sentinelPasswordKey) }}
{{- include "remory.secretVariable" (list "REMORY_S3_ACCESS_KEY_ID" $s3.existingSecret $s3.accessKeyIdKey) }}
{{- include "remory.secretVariable" (list "REMORY_S3_SECRET_ACCESS_KEY" $s3.existingSecret $s3.secretAccessKeyKey) }}
{{- include "remory.variables" (dict
  "REMORY_REDIS_SENTINELS" (join "," $redis.sentinels)
  "REMORY_S3_BUCKET" $s3.bucket
  "REMORY_S3_REGION" $s3.region
  "REMORY_S3_ENDPOINT_URL" $s3.endpointUrl
  "REMORY_S3_ENCRYPTION" $s3.encryption
  "REMORY_S3_KMS_KEY_ID" $s3.kmsKeyId
) }}
{{- end }}

{{/* Takes (list $ defaults). What the workers share with the sweeper and the test. */}}
{{- define "remory.workerEnv" -}}
{{- $root := first . -}}
{{- $worker := $root.Values.worker -}}
{{- include "remory.storageEnv" $root }}
{{- include "remory.componentEnv" (list (merge (last .) (dict
  "REMORY_METRICS_HOST" "0.0.0.0"
  "REMORY_METRICS_PORT" 9100
  "REMORY_SUMMARY_URL" $worker.summary.url
  "REMORY_SUMMARY_MODEL" $worker.summary.model
)) $worker) }}
{{- end }}
