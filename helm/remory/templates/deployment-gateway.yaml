{{- $component := list . "gateway" }}
{{- $gateway := .Values.gateway }}
{{- if $gateway.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "remory.metadata" $component | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "remory.selector" $component | nindent 6 }}
  template:
    {{- include "remory.pod" (append $component $gateway) | nindent 4 }}
      {{- include "remory.spread" $component | nindent 6 }}
      serviceAccountName: {{ include "remory.serviceAccount" . | quote }}
      terminationGracePeriodSeconds: {{ add $gateway.drainSeconds 20 }}
      containers:
        - name: gateway
          {{- include "remory.image" (list . .Values.image.name "") | nindent 10 }}
          command: [remory, serve, --host=0.0.0.0, --port=8080]
          env:
            {{- include "remory.storageEnv" . | indent 12 }}
            {{- include "remory.secretVariable" (list "REMORY_UPSTREAM_API_KEY" $gateway.upstream.existingSecret $gateway.upstream.key) | indent 12 }}
            {{- include "remory.componentEnv" (list (dict
              "REMORY_API_KEYS_FILE" "/etc/remory/keys/api-keys.json"
              "REMORY_UPSTREAM_URL" $gateway.upstream.url
              "REMORY_PROXY_TEXT_ONLY" (.Values.withoutEngine | default "")
              "REMORY_TRITON_URL" (and $gateway.asksEngine (not .Values.withoutEngine) | default false | ternary (printf "dns:///%s:8001" (include "remory.name" (list . "triton"))) "")
              "REMORY_GATEWAY_DRAIN_S" $gateway.drainSeconds
            ) $gateway) | indent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          {{- include "remory.httpProbes" "http" | nindent 10 }}
          lifecycle:
            # Requests go on arriving until every node and load balancer has heard that the pod is going.
            preStop:
              exec: {command: [sleep, "10"]}
          resources: {{- toYaml $gateway.resources | nindent 12 }}
          {{- include "remory.mounts" $gateway | nindent 10 }}
            - {name: api-keys, mountPath: /etc/remory/keys, readOnly: true}
      {{- include "remory.volumes" $gateway | nindent 6 }}
        - name: api-keys
          secret:
            secretName: {{ $gateway.apiKeys.existingSecret | default (include "remory.name" $component) | quote }}
            items:
              - {key: {{ quote $gateway.apiKeys.key }}, path: api-keys.json}
{{- end }}
