# Runs two pods on the edge nodes with the label region=north, at port 30080 of each. Name an image of your own.
# The pods tolerate the taint of the nodes that joined with `cloudcore token --dedicated`.
apiVersion: kubetether.io/v1alpha1
kind: EdgeApp
metadata:
  name: kiosk
spec:
  image: registry.example.com/kiosk:2
  port: 8080
  replicas: 2
  environments:
    - {name: GREETING, value: Welcome}
  nodeSelector: {region: north}
  prepull: true
  expose: {mode: nodeport, nodePort: 30080}
