# Objects for the other examples to send. Without a policy or a pin, they stay in the cluster.
apiVersion: v1
kind: ConfigMap
metadata:
  name: prices
  labels: {app: till}
data:
  espresso: "2.40"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: menu
data:
  soup: leek
