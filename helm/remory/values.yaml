# docs/deployment.md is the guide. An install needs values-trial.yaml, or else redis.existingSecret and s3.bucket.

# The start of every resource's name. The default is the release's name, with "-remory" unless it has that.
fullnameOverride: ""

# True leaves out Triton, and so needs no GPU. Memories are then text only, and search uses keywords.
withoutEngine: false

image:
  # Where you pushed the two images, such as registry.example.com/agents. Empty if the nodes already have them.
  registry: ""
  # Built from Dockerfile, for the workers, the sweeper and the gateway.
  name: remory
  # Built from Dockerfile.triton.
  tritonName: remory-triton
  # The default is the chart's appVersion.
  tag: ""
  # Another tag for Triton, so that a new worker image need not reload the model.
  tritonTag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

model:
  # A hub name, or a folder in a volume. Empty is the starter, which is a demonstration.
  checkpoint: ""
  # A commit, so that every replica loads the same weights.
  checkpointRevision: ""
  # Empty is the actor and revision that the checkpoint names.
  # Without an engine, workers load only its tokenizer, and estimate tokens if it is empty.
  actor: ""
  actorRevision: ""
  # The sentence model for search by meaning. Empty is the default model, and "off", in quotes, is keywords alone.
  embedder: ""
  embedderRevision: ""
  # A Hugging Face token, for private or gated models.
  hubToken:
    existingSecret: ""
    key: token

redis:
  # Holds a URL such as rediss://:password@host:6379/0.
  existingSecret: ""
  urlKey: url
  # host:port of each sentinel. The URL's host is then the master's name.
  sentinels: []
  # The key of the sentinels' password in the same Secret, if they have one.
  sentinelPasswordKey: ""

s3:
  # It must exist.
  bucket: ""
  region: ""
  # Empty is AWS.
  endpointUrl: ""
  # Empty leaves the credentials to the service account's workload identity.
  existingSecret: ""
  accessKeyIdKey: access-key-id
  secretAccessKeyKey: secret-access-key
  # AES256, aws:kms or aws:kms:dsse. Empty is the bucket's own.
  encryption: ""
  kmsKeyId: ""

# For the pods that reach S3. Triton does not use it.
serviceAccount:
  create: true
  # The default is the release's full name.
  name: ""
  # For workload identity, such as eks.amazonaws.com/role-arn.
  annotations: {}

# Set the three ids to null where the platform assigns them, as OpenShift does.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault

triton:
  replicas: 1
  # For each replica. More than one spreads the actor over them, and 0 runs it on the CPU.
  gpus: 1
  gpuResource: nvidia.com/gpu
  runtimeClassName: ""
  # True starts a new replica before an old one stops, which needs spare GPUs. False replaces one at a time.
  surge: false
  # How long a replica may take to download and load its model.
  startupSeconds: 3600
  # How long running calls may go on once a replica is told to stop.
  drainSeconds: 600
  # The size of /dev/shm, through which every tensor passes. It counts towards the memory limit.
  sharedMemory: 2Gi
  # Downloaded models.
  cache:
    size: 150Gi
    # False downloads them again into each new pod.
    persistent: false
    storageClass: ""
    # Several replicas, or surge, need ReadWriteMany.
    accessMode: ReadWriteOnce
    # A claim of your own, in place of the above.
    existingClaim: ""
  # REMORY_* settings from docs/configuration.md, such as REMORY_CONTEXT_LIMIT: 131072.
  settings: {}
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 96Gi}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# The sweeper and the pod of `helm test` share the workers' settings, placement, extra variables and volumes.
worker:
  replicas: 2
  # Jobs at once in each pod.
  concurrency: 4
  # How long running jobs may go on once a pod is told to stop. They are then handed back, attempts unspent.
  drainSeconds: 600
  # An OpenAI-compatible server that writes the summaries, usually the agents' own. Empty leaves them to Triton or to rules.
  summary:
    url: ""
    model: ""
    existingSecret: ""
    key: api-key
  # REMORY_* settings, such as REMORY_KEEP_VERSIONS: 10.
  settings: {}
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

sweeper:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

gateway:
  enabled: true
  replicas: 2
  # A JSON object of bearer key to tenant. With no Secret, the chart generates one key for the tenant "default".
  apiKeys:
    existingSecret: ""
    key: api-keys
  # The model server behind the drop-in proxy, such as http://vllm:8000/v1. Empty serves the API alone.
  upstream:
    url: ""
    existingSecret: ""
    key: api-key
  # How long open requests and streams may go on once a pod is told to stop.
  drainSeconds: 120
  service:
    type: ClusterIP
    port: 80
    annotations: {}
  # It routes /v1 alone, so the metrics stay inside the cluster.
  ingress:
    enabled: false
    host: ""
    className: ""
    # The Secret with the host's certificate. Without one, keys travel in the clear unless TLS ends elsewhere.
    tlsSecret: ""
    annotations: {}
  # Lets the console ask Triton which tokens a memory's soft tokens are most like.
  asksEngine: false
  # REMORY_* settings, such as REMORY_PROXY_THRESHOLD: 100000.
  settings: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# One Redis and one S3 server inside the release, with generated passwords. Uninstalling deletes their data.
trial:
  enabled: false
  # Empty is the cluster's default.
  storageClass: ""
  redis:
    image: docker.io/library/redis:8.2.2-alpine
    size: 1Gi
    resources:
      requests: {cpu: 50m, memory: 64Mi}
      limits: {memory: 512Mi}
  s3:
    # Silo is a maintained fork of MinIO, and opens its volumes. An image of MinIO itself works too.
    image: docker.io/pgsty/silo:RELEASE.2026-10-26T00-00-00Z
    size: 10Gi
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 1Gi}

# Needs KEDA, and a Prometheus that scrapes the release with the labels that serviceMonitor gives.
keda:
  # Such as http://prometheus-operated.monitoring:9090.
  prometheusUrl: ""
  worker:
    enabled: false
    # At 0 the sweeper keeps the queue, and the first job waits for a pod to start.
    minReplicas: 1
    maxReplicas: 8
    # Jobs queued or running for each pod.
    jobsPerReplica: 4
  triton:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # Seconds of queue time a second for each replica, which is the mean number of calls that wait.
    waitingCallsPerReplica: 2
    # Replicas are added, and kept, so that on average they are no busier than this.
    busyShare: 0.8

# Lets a node drain take one pod of each kind at a time.
podDisruptionBudget:
  enabled: false

# Limits who may connect to the release's pods. Only workers may call Triton.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may scrape metrics.
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # Peers that may call the gateway. Empty is anyone, who still needs a key.
  gatewayFrom: []

# Needs the Prometheus Operator, as do the alerts.
serviceMonitor:
  enabled: false
  interval: 15s
  # Those that your Prometheus selects by, such as release: kube-prometheus-stack.
  labels: {}

alerts:
  enabled: false
  labels: {}
  # A job that is unfinished after this long raises an alert.
  oldestJobSeconds: 900

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
