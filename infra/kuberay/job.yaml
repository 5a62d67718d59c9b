# One command on a cluster of its own, which is deleted when the command ends. Set the image, the command and the workspace.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: actorlab-train
spec:
  entrypoint: actorlab train-action
  runtimeEnvYAML: |
    working_dir: s3://my-bucket/workspaces/COMMIT.zip
  backoffLimit: 5 # each retry gets a new cluster, and resumes from the latest checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600 # time to read the head's logs
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # KubeRay draws a token, and keeps it in a Secret with the cluster's name
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300 # a new worker must pull the image and fill its cache again
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"} # it runs the driver, and takes no tasks
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: actorlab}
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          serviceAccountName: actorlab
          containers:
            - name: ray
              image: &image registry.example.com/actorlab:0.1.0
              envFrom: &settings
                - configMapRef: {name: actorlab}
                - secretRef: {name: actorlab-credentials, optional: true}
              env: [{name: ACTORLAB_CACHE_GB, value: "40"}]
              resources:
                limits: {cpu: "4", memory: 16Gi, ephemeral-storage: 60Gi}
              volumeMounts: &mounts
                - {name: cache, mountPath: /home/ubuntu/.cache}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - {name: cache, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory}} # for Ray's object store and NCCL
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: actorlab}
          spec:
            serviceAccountName: actorlab
            # Add the selector and the toleration of your preemptible pool here, and not to the head.
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: *image
                envFrom: *settings
                env: [{name: ACTORLAB_CACHE_GB, value: "200"}]
                resources:
                  limits: {nvidia.com/gpu: "1", cpu: "10", memory: 40Gi, ephemeral-storage: 230Gi}
                volumeMounts: *mounts
            volumes: *volumes
