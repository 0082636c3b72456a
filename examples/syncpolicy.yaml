# Keeps this namespace's ConfigMaps with the label app=till on the edge nodes with the label region=north.
apiVersion: kubetether.io/v1alpha1
kind: SyncPolicy
metadata:
  name: tills
spec:
  nodeSelector:
    matchLabels: {region: north}
  resources:
    - apiVersion: v1
      kind: ConfigMap
      selector:
        matchLabels: {app: till}
