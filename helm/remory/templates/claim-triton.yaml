{{- $triton := .Values.triton }}
{{- $cache := $triton.cache }}
{{- if and $cache.persistent (not $cache.existingClaim) (not .Values.withoutEngine) }}
{{- $replicas := ternary .Values.keda.triton.maxReplicas $triton.replicas .Values.keda.triton.enabled }}
{{- if and (ne $cache.accessMode "ReadWriteMany") (or $triton.surge (gt (int $replicas) 1)) }}
{{- fail "several Triton pods cannot share a ReadWriteOnce volume: set triton.cache.accessMode=ReadWriteMany, or triton.cache.persistent=false" }}
{{- end }}
{{ include "remory.claim" (list . (include "remory.cacheClaim" .) $cache.size $cache.storageClass $cache.accessMode) }}
{{- end }}
