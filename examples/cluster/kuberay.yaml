# NOT RUN: this project's tests have no Kubernetes. Check the images and sizes against your cluster.
#
#   kubectl create secret generic ray-token --from-literal=auth_token="$(openssl rand -hex 32)"
#   kubectl apply -f kuberay.yaml
#   kubectl port-forward service/sweeps-head-svc 8265 &
#   export RAY_AUTH_TOKEN="$(kubectl get secret ray-token -o jsonpath='{.data.auth_token}' | base64 -d)"
#   orchestrate submit sweep.yaml device=cuda --address http://127.0.0.1:8265 --out sweeps/first
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: sweeps
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    env: &token
      - {name: RAY_AUTH_MODE, value: token}
      - name: RAY_AUTH_TOKEN
        valueFrom: {secretKeyRef: {name: ray-token, key: auth_token}}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"} # the head runs the driver, and no trial
    template:
      spec:
        containers:
          - name: head
            # Yours: Ray, torch and the recipe's libraries, the same on every node. Orchestrate is not needed.
            image: &image example.com/ray-torch:2.61.0
            env: *token
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpus
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              env: *token
              resources:
                limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
