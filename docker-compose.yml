# A small cluster, cloudcore and three edges on one machine. docs/guides/compose.md has the details.
#   docker compose up --detach --wait
#   docker compose run --rm tour
name: kubetether

x-confined: &confined
  user: "10001:10001"
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: json-file, options: {max-size: 10m}}

x-ours: &ours
  <<: *confined
  image: kubetether:0.2.0
  pull_policy: never  # the `keys` service builds it
  init: true
  tmpfs: [/tmp]
  working_dir: /opt

x-lab: &lab ./lab:/opt/lab:ro,z

x-probe: &probe {interval: 5s, timeout: 20s, retries: 5, start_period: 3m}

# /readyz is public and on loopback, so the certificate is not checked.
x-readyz: &readyz |
  import http.client, ssl, sys
  connection = http.client.HTTPSConnection(sys.argv[1], context=ssl._create_unverified_context())
  connection.request("GET", "/readyz")
  sys.exit(connection.getresponse().status != 200)

x-edge: &edge
  <<: *ours
  command: [edgecore, run]
  restart: unless-stopped
  networks: [edge]
  depends_on:
    cloudcore: {condition: service_healthy}
    registry: {condition: service_healthy}
  healthcheck:
    <<: *probe
    test: [CMD, python, -c, *readyz, "127.0.0.1:10550"]

x-edge-settings: &edge-settings
  EDGECORE_JOIN: https://cloudcore:8443
  EDGECORE_TOKEN_FILE: /token/token
  EDGECORE_ALLOW_TASKS: "true"
  EDGECORE_CRI_ENDPOINT: none
  EDGECORE_INSECURE_REGISTRY: registry:5000
  EDGECORE_PROXY: none  # Docker passes the host's proxy settings to every container

services:
  # Generates the cluster's keys on the first start, and exits. It runs as root to chown the volumes.
  keys:
    <<: *ours
    build: .
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    command: [python, -m, lab.compose.keys, "${KUBETETHER_API_PORT:-16443}"]
    volumes:
      - *lab
      - ./deploy/compose:/host:z
      - etcd-keys:/volumes/etcd-keys
      - etcd-data:/volumes/etcd-data
      - apiserver-keys:/volumes/apiserver-keys
      - admin:/volumes/admin
      - broker:/volumes/broker
      - token:/volumes/token
      - registry:/volumes/registry

  etcd:
    <<: *confined
    image: registry.k8s.io/etcd:3.6.5-0
    entrypoint: [/usr/local/bin/etcd]
    command:
      - --data-dir=/data/etcd
      - --listen-client-urls=https://0.0.0.0:2379
      - --advertise-client-urls=https://etcd:2379
      - --client-cert-auth
      - --trusted-ca-file=/keys/ca.crt
      - --cert-file=/keys/etcd.crt
      - --key-file=/keys/etcd.key
    environment: {NO_PROXY: "*"}
    restart: unless-stopped
    networks: [store]
    volumes: ["etcd-keys:/keys:ro", "etcd-data:/data"]
    depends_on:
      keys: {condition: service_completed_successfully}
    healthcheck:
      <<: *probe
      test: [CMD, etcdctl, "--endpoints=https://127.0.0.1:2379", --cacert=/keys/ca.crt, --cert=/keys/etcd.crt,
             --key=/keys/etcd.key, endpoint, health]

  # Its image has no shell or client to run a health check with, so setup waits for its /readyz.
  apiserver:
    <<: *confined
    image: registry.k8s.io/kube-apiserver:v1.34.3
    cap_add: [NET_BIND_SERVICE]  # the program's file carries this capability, and cannot be run without it
    entrypoint: [/usr/local/bin/kube-apiserver]
    command:
      - --etcd-servers=https://etcd:2379
      - --etcd-cafile=/keys/etcd-ca.crt
      - --etcd-certfile=/keys/etcd-client.crt
      - --etcd-keyfile=/keys/etcd-client.key
      - --tls-cert-file=/keys/apiserver.crt
      - --tls-private-key-file=/keys/apiserver.key
      - --client-ca-file=/keys/ca.crt
      - --kubelet-client-certificate=/keys/kubelet-client.crt
      - --kubelet-client-key=/keys/kubelet-client.key
      - --service-account-key-file=/keys/accounts.key
      - --service-account-signing-key-file=/keys/accounts.key
      - --service-account-issuer=https://kubernetes.default.svc
      - --service-cluster-ip-range=10.96.0.0/16
      - --authorization-mode=Node,RBAC
      - --disable-admission-plugins=ServiceAccount  # no controller manager runs to make them
      - --profiling=false
    environment: {NO_PROXY: "*"}
    restart: unless-stopped
    networks: [store, cloud]
    ports: ["127.0.0.1:${KUBETETHER_API_PORT:-16443}:6443"]
    volumes: ["apiserver-keys:/keys:ro"]
    depends_on:
      etcd: {condition: service_healthy}

  # Runs cloudcore install, broker-config and token, lets the API server call kubelets, and exits.
  setup:
    <<: *ours
    command: [python, -m, lab.compose.setup]
    environment: {KUBECONFIG: /admin/kubeconfig}
    networks: [cloud]
    volumes: [*lab, "admin:/admin:ro", "broker:/broker", "token:/token"]
    depends_on: [apiserver]

  broker:
    <<: *confined
    image: eclipse-mosquitto:2.0.22
    command: [mosquitto, -c, /broker/mosquitto.conf]
    restart: unless-stopped
    networks: [cloud, edge]
    volumes: ["broker:/broker:ro"]
    tmpfs: [/mosquitto/data, /mosquitto/log]
    depends_on:
      setup: {condition: service_completed_successfully}
    healthcheck:
      <<: *probe
      # A probe that connected would need a certificate, or fill the log with failed handshakes.
      test: [CMD-SHELL, "netstat -ltn | grep -q ':8883 '"]

  registry:
    <<: *confined
    image: registry:2.8.3
    environment: {REGISTRY_LOG_ACCESSLOG_DISABLED: "true", REGISTRY_LOG_LEVEL: error}
    restart: unless-stopped
    networks: [cloud, edge]
    ports: ["127.0.0.1:${KUBETETHER_REGISTRY_PORT:-15000}:5000"]
    volumes:
      - {type: volume, source: registry, target: /var/lib/registry, volume: {nocopy: true}}
    depends_on:
      keys: {condition: service_completed_successfully}
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:5000/v2/"]

  cloudcore:
    <<: *ours
    command:
      - cloudcore
      - run
      - --broker=mqtts://broker:8883
      - --kubelet-listen=kubelet-port:10250
      - --image-registry=http://registry:5000
      - --cache-dir=/var/lib/kubetether
      - --cache-size=2GiB
    environment: {KUBECONFIG: /admin/kubeconfig, NO_PROXY: "*", no_proxy: "*"}
    restart: unless-stopped
    networks:
      cloud: {aliases: [kubelet-port]}  # so that this port is bound only where the API server is
      edge:
    volumes: ["admin:/admin:ro", "cache:/var/lib/kubetether"]
    depends_on:
      setup: {condition: service_completed_successfully}
      broker: {condition: service_started}
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, *readyz, "127.0.0.1:8443"]

  # This edge reaches the broker through a relay in its own container, which the tour can cut.
  edge-1:
    <<: *edge
    command: [sh, -c, "python -m lab.compose.link & exec edgecore run --broker=mqtts://127.0.0.1:8883"]
    environment: {<<: *edge-settings, EDGECORE_NODE: edge-1}
    volumes: ["edge-1:/var/lib/kubetether", "token:/token:ro", *lab]

  edge-2:
    <<: *edge
    environment:
      <<: *edge-settings
      EDGECORE_NODE: edge-2
      EDGECORE_IMAGES_OVER_LINK: "true"
      EDGECORE_MAX_USED_PERCENT: "100"  # so that the tour passes on a machine with a nearly full disk
    volumes: ["edge-2:/var/lib/kubetether", "token:/token:ro"]

  edge-3:
    <<: *edge
    environment: {<<: *edge-settings, EDGECORE_NODE: edge-3}
    volumes: ["edge-3:/var/lib/kubetether", "token:/token:ro"]

  # The tour reads each edge's objects from that edge's data volume.
  tour:
    <<: *ours
    profiles: [tour]
    command: [python, -m, lab.compose.stage]
    environment: {KUBECONFIG: /admin/kubeconfig}
    networks: [cloud]
    volumes: [*lab, "admin:/admin:ro", "edge-1:/edges/edge-1", "edge-2:/edges/edge-2", "edge-3:/edges/edge-3"]

networks:
  store: {internal: true}
  cloud:
  edge: {internal: true}

volumes:
  etcd-keys:
  etcd-data:
  apiserver-keys:
  admin:
  broker:
  token:
  registry:
  cache:
  edge-1:
  edge-2:
  edge-3:
