# A batch job on KubeRay 1.6 or later, on a cluster that lasts as long as the job. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardstep-batch
spec:
  entrypoint: >-
    shardstep batch s3://my-bucket/prompts.jsonl s3://my-bucket/results.jsonl --max-tokens 256
    --model HuggingFaceTB/SmolLM2-135M-Instruct --device cuda --tp 2 --replicas 2 --placement-timeout 1200
  # Each retry has a new cluster, and resumes. Exit code 3 is retried too, which loads no model and changes no row.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            # The driver runs here, and keeps a copy of the rows on this pod's disk.
            - name: head
              image: &image shardstep:0.1.0
              envFrom:
                - secretRef: {name: shardstep-batch} # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and perhaps HF_TOKEN.
              resources:
                limits: {cpu: "4", memory: 12Gi, ephemeral-storage: 50Gi}
    workerGroupSpecs:
      - groupName: ranks
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {object-store-memory: "200000000"} # Nothing large goes through it.
        template:
          spec:
            securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch} # The image's user writes the weights.
            containers:
              - name: ranks
                image: *image
                # For a group that spans pods over InfiniBand or RoCE, take the two lines marked RDMA out of their comments.
                securityContext:
                  capabilities: {add: [IPC_LOCK]}
                  # runAsUser: 0 # RDMA: only root gets an added capability. Not needed where `ulimit -l` is unlimited.
                resources:
                  limits:
                    cpu: "8"
                    memory: 64Gi
                    nvidia.com/gpu: "2"
                    # rdma/rdma_shared_device_a: "1" # RDMA: use the name that the cluster's device plugin gives.
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
                  - {name: weights, mountPath: /home/shardstep/.cache}
            volumes:
              # For NCCL and Ray. A container's own 64 MiB is too little.
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 8Gi}
              # A disk for each pod, of the default storage class. A ReadWriteMany claim would outlive the pods.
              - name: weights
                ephemeral:
                  volumeClaimTemplate:
                    spec:
                      accessModes: [ReadWriteOnce]
                      resources:
                        requests: {storage: 200Gi}
