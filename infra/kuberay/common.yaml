# What cluster.yaml and job.yaml both need. Set the addresses.
apiVersion: v1
kind: ConfigMap
metadata:
  name: actorlab
data:
  ACTORLAB_STORAGE: s3://my-bucket/actorlab
  MLFLOW_TRACKING_URI: https://mlflow.example.com
  ACTORLAB_AUTOSCALE: nodes=8,gpus=1,cores=10 # as the worker group's maxReplicas and limits
  AWS_DEFAULT_REGION: us-east-1
  # AWS_ENDPOINT_URL: https://s3.example.com
---
# Bind it to a cloud role that can use the bucket, or put keys in a Secret named actorlab-credentials.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: actorlab
---
# torch's and NCCL's ports ask for no token, so only our own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: actorlab
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: actorlab}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: actorlab}
    - ports: [{port: 8265}] # the job server, for KubeRay's operator and submitter; it asks for the token
