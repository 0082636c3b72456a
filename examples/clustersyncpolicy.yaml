# Keeps the PriorityClass "checkout" on every edge node.
apiVersion: kubetether.io/v1alpha1
kind: ClusterSyncPolicy
metadata:
  name: priorities
spec:
  nodeSelector: {}
  resources:
    - apiVersion: scheduling.k8s.io/v1
      kind: PriorityClass
      names: [checkout]
