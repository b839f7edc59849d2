# docs/deployment.md has the steps. PostgreSQL and Redis are not part of this chart.

images: # Built from docker/control.Dockerfile and docker/worker.Dockerfile.
  control: inferenceflow-control:local
  worker: inferenceflow-worker:local
  pullSecrets: []

# A Secret that you make. The control plane gets all of it, as settings. It needs SECRET_KEY,
# DATABASE_URL, REDIS_URL and WORKER_REDIS_URL; METRICS_TOKEN for KEDA; and FLOWER_PASSWORD for
# Flower. Workers get only their Redis URL, and HF_TOKEN if it is there.
secretName: inferenceflow

# Any setting of docs/settings.md that is not secret.
settings:
  ALLOWED_HOSTS: localhost
  LOG_FORMAT: json
  SCHEDULER_V2_ENABLED: true
  ESTIMATOR_CALIBRATED: true
  ADAPTIVE_DISPATCH_ENABLED: true

storage:
  bucket: "" # Such as s3://inferenceflow/files, with its AWS_ keys in the Secret.
  claim: inferenceflow-files # Without a bucket: a ReadWriteMany claim that you make.

controlPlane:
  stopped: false # For a backup before an upgrade. Workers finish what they hold.
  replicas: { web: 2, dispatcher: 1, control: 1, beat: 1 }
  resources:
    web: { requests: { cpu: 500m, memory: 1Gi } }
    dispatcher: { requests: { cpu: "1", memory: 512Mi } }
    control: { requests: { cpu: "1", memory: 2Gi } }
  nodeSelector: {}
  tolerations: []

flower:
  enabled: false

# With KEDA, each entry of `workers` runs from `minReplicas` to `replicas`, as its deadlines need.
keda:
  enabled: false
  startSeconds: 600 # From asking for a pod to a ready worker, a new node included.

workers: # One entry for each served model. Any key of `workerDefaults` may be added to it.
  - name: qwen
    model: Qwen/Qwen3-4B

workerDefaults:
  replicas: 1
  minReplicas: 0
  gpus: 1 # Of each replica. Several get that --tensor-parallel-size.
  args: [] # More options of `inferenceflow worker`.
  engineArgs: [] # For vLLM.
  # The key in the Secret. For a confined user, store what `add_host NAME --replicas N` prints.
  redisUrlKey: WORKER_REDIS_URL
  cacheClaim: "" # Keeps the weights between starts. Without one, each start downloads them.
  drainSeconds: 300
  resources: {}
  nodeSelector: {}
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
