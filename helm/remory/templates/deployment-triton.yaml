{{- if not .Values.withoutEngine }}
{{- $component := list . "triton" }}
{{- $triton := .Values.triton }}
{{- $model := .Values.model }}
{{- $resources := deepCopy $triton.resources }}
{{- if $triton.gpus }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict $triton.gpuResource $triton.gpus)) }}
{{- end }}
{{- $probe := toJson (list "python3" "-m" "remory.engine.probe" "127.0.0.1:8000") }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "remory.metadata" $component | nindent 2 }}
spec:
  {{- if not .Values.keda.triton.enabled }}
  replicas: {{ $triton.replicas }}
  {{- end }}
  strategy:
    rollingUpdate:
      maxSurge: {{ ternary 1 0 $triton.surge }}
      maxUnavailable: {{ ternary 0 1 $triton.surge }}
  progressDeadlineSeconds: {{ add $triton.startupSeconds $triton.drainSeconds 600 }}
  selector:
    matchLabels: {{- include "remory.selector" $component | nindent 6 }}
  template:
    {{- include "remory.pod" (append $component $triton) | nindent 4 }}
      terminationGracePeriodSeconds: {{ add $triton.drainSeconds 60 }}
      containers:
        - name: triton
          {{- include "remory.image" (list . .Values.image.tritonName .Values.image.tritonTag) | nindent 10 }}
          # A killed server leaves its shared memory behind, and the volume outlives the container.
          command: [sh, -c, 'rm -f "$0"/triton_python_backend_shm_region_*; exec tritonserver "$@"', /dev/shm]
          args:
            - --model-repository=/models
            - --disable-auto-complete-config
            - --grpc-address=0.0.0.0
            - --grpc-port=8001
            - --metrics-address=0.0.0.0
            - --metrics-port=8002
            # HTTP serves the same models, and is for the probes alone.
            - --http-address=127.0.0.1
            - --http-port=8000
            - --allow-gpu-metrics={{ gt (int $triton.gpus) 0 }}
            - --exit-timeout-secs={{ int $triton.drainSeconds }}
          env:
            {{- include "remory.secretVariable" (list "HF_TOKEN" $model.hubToken.existingSecret $model.hubToken.key) | indent 12 }}
            {{- /* A named device fails where `auto` would fall back to the CPU. NVIDIA's image asks for all GPUs. */}}
            {{- include "remory.componentEnv" (list (dict
              "HF_HOME" "/cache"
              "NVIDIA_VISIBLE_DEVICES" (ternary "" "void" (gt (int $triton.gpus) 0))
              "REMORY_DEVICE" (ternary "cuda:0" "cpu" (gt (int $triton.gpus) 0))
              "REMORY_DEVICE_MAP" (ternary "auto" "" (gt (int $triton.gpus) 1))
              "REMORY_CHECKPOINT" $model.checkpoint
              "REMORY_CHECKPOINT_REVISION" $model.checkpointRevision
              "REMORY_ACTOR" $model.actor
              "REMORY_ACTOR_REVISION" $model.actorRevision
              "REMORY_EMBEDDER" $model.embedder
              "REMORY_EMBEDDER_REVISION" $model.embedderRevision
            ) $triton) | indent 12 }}
          ports:
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # Each sends an inference, because Triton's health endpoints pass with a dead Python stub.
          startupProbe:
            exec: {command: {{ $probe }}}
            periodSeconds: 10
            timeoutSeconds: 20
            failureThreshold: {{ div (add $triton.startupSeconds 9) 10 }}
          readinessProbe:
            exec: {command: {{ $probe }}}
            periodSeconds: 5
            timeoutSeconds: 20
            failureThreshold: 2
          livenessProbe:
            exec: {command: {{ $probe }}}
            periodSeconds: 20
            timeoutSeconds: 20
            failureThreshold: 3
            # An engine that is dead or stuck has nothing to finish.
            terminationGracePeriodSeconds: 40
          lifecycle:
            # Triton refuses calls from SIGTERM on, and cluster DNS may name the pod for another 30 s.
            preStop:
              exec: {command: [sleep, "30"]}
          resources: {{- toYaml $resources | nindent 12 }}
          {{- include "remory.mounts" $triton | nindent 10 }}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      {{- include "remory.volumes" $triton | nindent 6 }}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ quote $triton.sharedMemory }}}
        - name: cache
          {{- if or $triton.cache.existingClaim $triton.cache.persistent }}
          persistentVolumeClaim:
            claimName: {{ $triton.cache.existingClaim | default (include "remory.name" (list . (include "remory.cacheClaim" .))) | quote }}
          {{- else }}
          emptyDir: {sizeLimit: {{ quote $triton.cache.size }}}
          {{- end }}
{{- end }}
