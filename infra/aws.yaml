# A Ray cluster on EC2, for `ray up`: a small head, and spot GPU workers while a job needs them.
# Set the image, the addresses, the region, the AMI and the instance profiles.
cluster_name: actorlab
auth_mode: token # `ray up` sends ~/.ray/auth_token to the nodes
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # a stopped worker's disk would still be billed

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/actorlab:0.1.0
  container_name: actorlab
  run_options:
    - --env ACTORLAB_STORAGE=s3://my-bucket/actorlab
    - --env MLFLOW_TRACKING_URI=https://mlflow.example.com
    - --env ACTORLAB_AUTOSCALE=nodes=4,gpus=4,cores=48 # as the `gpu` type below
    - --env AWS_DEFAULT_REGION=us-east-1
    - --ulimit nofile=65536
  worker_run_options:
    - --shm-size=128g # Ray would size it for its object store alone, and NCCL needs it too

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs the driver, and takes no tasks
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &ami ami-00000000000000000 # Ubuntu with Docker, NVIDIA's container toolkit and driver 580 or later
      IamInstanceProfile: {Name: actorlab-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          # For the AMI, the image and 200 GB of cache. At gp3's default rate, filling that would take half an hour.
          Ebs: {VolumeSize: 350, VolumeType: gp3, Throughput: 1000, Iops: 4000, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g6.12xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *ami
      IamInstanceProfile: {Name: actorlab-worker}
      BlockDeviceMappings: *disk

initialization_commands: [] # `docker login` goes here, for a private registry
# The image has everything, Python 3.14 included, and Ray's defaults would install more.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
