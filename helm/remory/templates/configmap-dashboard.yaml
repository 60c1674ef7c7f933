{{- if .Values.dashboard.enabled }}
{{- $text := .Files.Get "files/panels.yaml" }}
{{- range $word, $components := dict "QUEUE" "worker|sweeper" "TRITON" "triton" "GATEWAY" "gateway" "EVERY" "worker|sweeper|triton|gateway" }}
{{- $text = replace (printf "{%s}" $word) (printf "{%s}" (include "remory.series" (list $ $components))) $text }}
{{- end }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $panel := fromYamlArray $text }}
{{- $targets := list }}
{{- range $legend, $query := $panel.queries }}
{{- if not (and $.Values.withoutEngine (contains "remory_engine_" $query)) }}
{{- $targets = append $targets (dict "refId" (printf "Q%d" (len $targets)) "expr" $query "legendFormat" $legend) }}
{{- end }}
{{- end }}
{{- if $targets }}
{{- $index := len $panels }}
{{- $panels = append $panels (dict
  "id" (add1 $index)
  "type" "timeseries"
  "title" $panel.title
  "datasource" $source
  "targets" $targets
  "gridPos" (dict "w" 12 "h" 8 "x" (mul 12 (mod $index 2)) "y" (mul 8 (div $index 2)))
  "fieldConfig" (dict "defaults" (dict "unit" ($panel.unit | default "short") "min" 0) "overrides" list)
) }}
{{- end }}
{{- end }}
{{- $id := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- $uid := printf "remory-%s" (sha256sum $id | trunc 16) }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "remory.metadata" (list . "dashboard") | nindent 2 }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  {{ $uid }}.json: |
    {{- dict
      "uid" $uid
      "title" (printf "REMORY %s" $id)
      "schemaVersion" 39
      "refresh" "30s"
      "time" (dict "from" "now-3h" "to" "now")
      "templating" (dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")))
      "panels" $panels
    | toPrettyJson | nindent 4 }}
{{- end }}
