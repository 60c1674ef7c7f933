# Everything inside the release, with the starter model on a CPU. It requests about 2 cores and 4 GiB.
trial:
  enabled: true

triton:
  gpus: 0
  startupSeconds: 900
  drainSeconds: 60
  sharedMemory: 256Mi
  cache:
    size: 2Gi
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 6Gi}
  tolerations: []
  extraEnv:
    # torch would start a thread for each of the node's cores.
    - {name: OMP_NUM_THREADS, value: "2"}

worker:
  replicas: 1
  concurrency: 2
  drainSeconds: 60
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}

gateway:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
