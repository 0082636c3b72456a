# The price list, and a service in each shop that serves it: http://prices/tea answers 2.50.
apiVersion: v1
kind: ConfigMap
metadata:
  name: prices
data:
  tea: "2.50"
  milk: "1.10"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: prices
spec:
  selector:
    matchLabels: {app: prices}
  template:
    metadata:
      labels: {app: prices}
    spec:
      nodeSelector: {node-role.kubernetes.io/edge: ""}
      tolerations:
        - {key: kubetether.io/edge, operator: Exists}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      containers:
        - name: prices
          image: busybox:1.37
          command: [httpd, -f, -p, "8080", -h, /prices]
          # A price list without tea makes the pod unready, which is how a rollout notices it.
          readinessProbe:
            httpGet: {path: /tea, port: 8080}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: prices, mountPath: /prices}
      volumes:
        - {name: prices, configMap: {name: prices}}
---
apiVersion: v1
kind: Service
metadata:
  name: prices
spec:
  selector: {app: prices}
  ports:
    - {name: http, port: 80, targetPort: 8080}
