# Sends each change of the ConfigMap or the DaemonSet prices to the nodes with the label ring=canary, then to a
# quarter of all, then to the rest, and takes it back if a node fails. A policy, a pin or a pod still decides which
# nodes hold the ConfigMap. The DaemonSet needs `updateStrategy: {type: OnDelete}`.
apiVersion: kubetether.io/v1alpha1
kind: EdgeRollout
metadata:
  name: tills
spec:
  resources:
    - {apiVersion: v1, kind: ConfigMap, names: [prices]}
    - {apiVersion: apps/v1, kind: DaemonSet, names: [prices]}
  waves:
    - selector:
        matchLabels: {ring: canary}
    - limit: 25%
  soakSeconds: 300
  failureTolerate: "0"
  onFailure: Rollback
