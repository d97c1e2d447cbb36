# One job on two pods of eight GPUs, with its checkpoints and logs in an object store:
#
#   kubectl apply -f scripts/train.k8s.yaml
#
# Fill in your image (one with this package and its `s3` extra), your bucket, your config, and a Secret named
# `object-store` with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For more pods, change the three lines marked HOSTS.
apiVersion: v1
kind: ConfigMap
metadata:
  name: pretrain
data:
  run.toml: |
    [model]
    name = "llama3"
    flavor = "debugmodel"

    [training]
    steps = 10000
    global_batch_size = 128

    [checkpoint]
    folder = "s3://my-bucket/pretrain"
    interval_minutes = 30
---
apiVersion: v1
kind: Service # It gives each pod a name in the cluster's DNS.
metadata:
  name: pretrain
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: pretrain
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pretrain
spec:
  completionMode: Indexed
  completions: 2 # HOSTS
  parallelism: 2 # HOSTS
  backoffLimit: 20
  podReplacementPolicy: Failed # A pod is replaced only once it has saved and gone.
  podFailurePolicy:
    rules:
      - action: Ignore # An eviction is no failure of the run.
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      - action: Ignore # Nor is the stop of the other pods that follows.
        onExitCodes: { containerName: train, operator: In, values: [75] }
      - action: FailJob # A bad config would only fail again.
        onExitCodes: { containerName: train, operator: In, values: [2] }
  template:
    spec:
      subdomain: pretrain
      restartPolicy: Never
      shareProcessNamespace: true # As process 1, a launcher that still waits for the others would ignore SIGTERM.
      terminationGracePeriodSeconds: 600 # For the last step and its save.
      containers:
        - name: train
          image: my-registry/torchtitan-like
          command: [torchtitan-like, train, /config/run.toml, --from-environment, --job.dump_folder, /scratch/run]
          env:
            - { name: NNODES, value: "2" } # HOSTS
            - { name: MASTER_ADDR, value: pretrain-0.pretrain }
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: RDZV_LOCAL_ADDR
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - { name: MAX_RESTARTS, value: "3" }
            - { name: TORCHTITAN_LIKE_CACHE, value: /scratch/cache }
          envFrom:
            - secretRef: { name: object-store }
          resources:
            limits:
              nvidia.com/gpu: "8"
          volumeMounts:
            - { name: config, mountPath: /config }
            - { name: scratch, mountPath: /scratch }
            - { name: memory, mountPath: /dev/shm }
      volumes:
        - { name: config, configMap: { name: pretrain } }
        - { name: scratch, emptyDir: {} }
        - { name: memory, emptyDir: { medium: Memory } }
