# `jaxvideo train` on one TPU 7x slice in GKE. Replace IMAGE, BUCKET and POLICY; docs/pods.md has the steps.
apiVersion: v1
kind: Service
metadata:
  name: jaxvideo
spec:
  clusterIP: None  # gives each host a name, which GKE passes to the others in TPU_WORKER_HOSTNAMES
  publishNotReadyAddresses: true
  selector:
    job-name: jaxvideo
---
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxvideo
spec:
  completionMode: Indexed
  completions: 4  # hosts: the topology's chips, four to a host
  parallelism: 4
  backoffLimit: 40  # a fault restarts every host's container, and each restart counts
  template:
    spec:
      subdomain: jaxvideo
      restartPolicy: OnFailure  # in the same pod, so that the cache volume stays
      terminationGracePeriodSeconds: 600  # to save after SIGTERM
      serviceAccountName: jaxvideo
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu7x
        cloud.google.com/gke-tpu-topology: 2x2x4
        cloud.google.com/placement-policy-name: POLICY
      containers:
        - name: jaxvideo
          image: IMAGE
          args:
            - train
            - --config=wan2.1-14b/finetune
            - --training.data.data_path=gs://BUCKET/data
            - --training.checkpoint.output_dir=gs://BUCKET/runs/first
          envFrom:
            - secretRef:
                name: jaxvideo  # HF_TOKEN, WANDB_API_KEY and the like
                optional: true
          resources:
            requests:
              google.com/tpu: 4
            limits:
              google.com/tpu: 4
          volumeMounts:
            - name: cache
              mountPath: /cache
      volumes:
        - name: cache  # in memory, since the largest models do not fit a node's boot disk
          emptyDir:
            medium: Memory
            sizeLimit: 300Gi
