# A server on KubeRay 1.6 or later: two replicas of tp=2, each in a pod with two GPUs. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: shardstep
spec:
  rayVersion: 2.61.0
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: head
            image: &image shardstep:0.1.0
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    # The driver must be on a node of the cluster. It has a pod of its own, so that its probes never touch the head.
    - groupName: driver
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams: {num-cpus: "0"}
      template:
        metadata:
          labels: {shardstep-role: driver}
        spec:
          terminationGracePeriodSeconds: 45 # More than --drain-timeout.
          enableServiceLinks: false # The Service would set variables named SHARDSTEP_*.
          containers:
            - name: driver
              image: *image
              # KubeRay leaves a command alone if `ray start` is in it, and sets RAY_ADDRESS.
              command: [bash, -c]
              args:
                - >-
                  ray start --address "$RAY_ADDRESS" --num-cpus 0 --object-store-memory 200000000 &&
                  exec shardstep serve --host 0.0.0.0 --port 50051 --http-port 8000 --drain-timeout 30
                  --model HuggingFaceTB/SmolLM2-135M-Instruct --device cuda --tp 2 --replicas 2 --placement-timeout 1200
              env:
                - name: SHARDSTEP_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: shardstep, key: api-keys}
                - name: HF_TOKEN # The driver passes it to the nodes that fetch weights.
                  valueFrom:
                    secretKeyRef: {name: shardstep, key: hf-token, optional: true}
              ports:
                - {name: grpc, containerPort: 50051}
                - {name: http, containerPort: 8000}
              # The ports open with the first ready replica. An hour covers placement, download and load.
              startupProbe:
                grpc: {port: 50051}
                periodSeconds: 5
                failureThreshold: 720
              readinessProbe:
                grpc: {port: 50051}
                periodSeconds: 2
                timeoutSeconds: 2
              # Not gRPC health: that is NOT_SERVING during a recovery, and a restart would end the waiting streams.
              livenessProbe:
                httpGet: {path: /metrics, port: http}
                timeoutSeconds: 10
                failureThreshold: 6
              resources:
                limits: {cpu: "4", memory: 8Gi}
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
---
apiVersion: v1
kind: Service
metadata:
  name: shardstep
spec:
  selector: {ray.io/cluster: shardstep, shardstep-role: driver}
  ports:
    - {name: grpc, port: 50051, appProtocol: kubernetes.io/h2c}
    - {name: http, port: 8000}
