# Two nodes of eight GPUs. Set the image and the two URLs; keep `completions`, `parallelism` and --nnodes equal.
apiVersion: v1
kind: Service
metadata:
  name: tokenmill-train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: tokenmill-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tokenmill-train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20 # Each new try resumes from the last checkpoint.
  template:
    spec:
      subdomain: tokenmill-train
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      containers:
        - name: train
          image: REGISTRY/tokenmill-train:latest
          command: [torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=tokenmill-train-0.tokenmill-train
            - --master-port=29500
            - -m
            - runner
            - train
            - s3://BUCKET/datasets/corpus
            - --output=s3://BUCKET/runs/125m
            - --config=/src/deploy/configs/train-125m.yaml
            - --cache-dir=/cache
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          emptyDir: {sizeLimit: 40Gi}
        - name: shm # For NCCL.
          emptyDir: {medium: Memory}
