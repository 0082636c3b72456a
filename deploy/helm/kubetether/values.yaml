# The addresses at which devices reach this cluster.
advertise:
  # Broker URLs, such as [mqtts://edge.example.com:8883]. A device stores them when it joins.
  # Required with the bundled Mosquitto, whose certificate gets their host names. With your own broker the
  # default is broker.urls.
  brokers: []
  # cloudcore's URL, such as https://edge.example.com:8443. It is used in cloudcore's certificate, in the printed
  # join command, and by `cloudcore logs`.
  join: ""

# More names or IP addresses for the certificates of cloudcore and Mosquitto.
certificateNames: []

# The only namespaces that cloudcore serves, and in which it may read Secrets or write workloads. They must exist.
# With none listed it serves all.
watchNamespaces: []

# The resources that policies and pins may sync. cloudcore may get, list and watch them in the namespaces that it
# serves. With watchNamespaces, an entry for cluster-scoped resources needs `clusterScoped: true`.
# With `deviceStatus: true`, cloudcore may also write their status, for the policies that hand it to devices.
syncedKinds:
  - apiGroup: ""
    resources: [configmaps, secrets]

pods:
  # Grants what cloudcore needs for devices with a kubelet: to read pods and Secrets in the namespaces that it
  # serves, and to write for the kubelets.
  enabled: true
  # The only nodes that cloudcore may impersonate. With none listed, it keeps its own list of the edge nodes.
  nodeNames: []

# kubectl logs, exec, attach, cp, port-forward and top for pods on devices. cloudcore answers the API server as the
# devices' kubelet. Needs pods.enabled.
kubectl:
  enabled: true
  # The API server and metrics-server dial this port. Firewalls usually pass 10250.
  port: 10250
  # By default they dial the IP of a cloudcore pod. If they cannot, give a fixed IP address here, and the chart
  # makes the Service kubetether-kubelet for it.
  address: ""
  service:
    # ClusterIP takes the address as its cluster IP. A LoadBalancer must be given it by your provider's annotation.
    type: ClusterIP
    annotations: {}
  # Ends a session in which nothing is typed or printed for this long, such as 30m. Empty for cloudcore's default.
  idleTimeout: ""
  # For an API server or a metrics-server that verifies kubelets, such as kubernetes.io/kubelet-serving.
  # Each new pod then requests a certificate, which you must approve.
  signer: ""
  # cloudcore approves those requests itself. Whoever has its account can then get a day's serving certificate from
  # that signer for any name, even the API server's.
  selfApprove: false

apps:
  # Grants what cloudcore needs for EdgeApps: to write their Deployments, Services and Ingresses.
  enabled: true

rollouts:
  # Grants what cloudcore needs for an EdgeRollout of a DaemonSet: to read DaemonSets, and to restore their
  # templates. Needs pods.enabled. Rollouts of the syncedKinds work without it.
  daemonSets: true

# Images for devices that run with --images-over-link. cloudcore reads them, and sends what has changed.
images:
  # The only registries that cloudcore reads, such as [https://ghcr.io, docker.io]. With none it has no cache.
  registries: []
  # The runtimes' sandbox images, which every node may fetch. With none listed, any image named pause is one.
  sandboxImages: []
  # Each replica's cache, in Mi, Gi or Ti. Its emptyDir is a tenth larger. Losing it costs only time.
  cacheSize: 10Gi
  # A Secret in the release's namespace, and its key, with CA certificates to trust besides the public ones.
  ca:
    secret: ""
    key: ca.crt

image:
  repository: kubetether
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent

cloudcore:
  # The replicas divide the nodes among themselves, and take over from one that fails.
  replicas: 2
  logLevel: info
  logFormat: text # or json
  certificateLifetime: 365d
  extraArgs: []
  extraEnv: []
  podAnnotations: {}
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  service:
    type: ClusterIP
    port: 8443
    nodePort: 0  # 0 lets the cluster choose
    ipFamilyPolicy: ""  # PreferDualStack gives a dual-stack cluster's Service both families
    annotations: {}
  disruptionBudget:
    enabled: true
    maxUnavailable: 1

mosquitto:
  enabled: true
  image:
    repository: eclipse-mosquitto
    tag: 2.0.22
    pullPolicy: IfNotPresent
  podAnnotations: {}
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 512Mi}
  service:
    type: ClusterIP
    port: 8883
    nodePort: 0
    ipFamilyPolicy: ""
    annotations: {}

# Your own broker, with mosquitto.enabled=false.
broker:
  urls: []
  username: ""
  # A Secret in the release's namespace, and the key in it for each credential. Leave unused keys empty.
  secret:
    name: ""
    password: ""
    ca: ""
    cert: ""
    key: ""

topicPrefix: kubetether

# A Job runs `cloudcore install` before each install, upgrade and rollback. Without it, run that yourself.
installJob:
  enabled: true
  resources:
    requests: {cpu: 50m, memory: 96Mi}
    limits: {memory: 256Mi}

# Needs the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Applies to every pod. Where the platform assigns users, as OpenShift does, set the three numbers to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: []
nodeSelector: {}
tolerations: []
affinity: {}  # the chart adds a requirement that keeps its pods off edge Nodes
priorityClassName: ""
