{{- /* Rules that span several values, where the schema's message would not say what to do. */ -}}
{{- $secret := .Values.broker.secret }}
{{- $keys := compact (list $secret.password $secret.ca $secret.cert $secret.key) }}
{{- if .Values.mosquitto.enabled }}
  {{- if or .Values.broker.urls .Values.broker.username $secret.name }}
    {{- fail "broker.* is for your own broker: set mosquitto.enabled=false, or leave it out" }}
  {{- end }}
  {{- if not .Values.advertise.brokers }}
    {{- fail "devices need the broker's address: add --set 'advertise.brokers={mqtts://HOST:PORT}'" }}
  {{- end }}
  {{- range .Values.advertise.brokers }}
    {{- if not (hasPrefix "mqtts://" .) }}
      {{- fail (printf "the bundled Mosquitto speaks only mqtts://, so advertise.brokers cannot have %s" .) }}
    {{- end }}
  {{- end }}
{{- else if not .Values.broker.urls }}
  {{- fail "without the bundled Mosquitto, cloudcore needs a broker: set broker.urls" }}
{{- end }}
{{- if ne (empty $keys) (empty $secret.name) }}
  {{- fail "broker.secret needs both a name and at least one of password, ca, cert and key" }}
{{- end }}
{{- if ne (empty $secret.cert) (empty $secret.key) }}
  {{- fail "broker.secret.cert and broker.secret.key go together" }}
{{- end }}
{{- range .Values.watchNamespaces }}
  {{- if eq . $.Release.Namespace }}
    {{- fail (printf "watchNamespaces cannot have %s, the release's namespace, which holds the CA: keep what you sync in another" .) }}
  {{- else if hasPrefix "kube-" . }}
    {{- fail (printf "watchNamespaces cannot have %s: the accounts of a kube-* namespace control the cluster, so keep what you sync in another" .) }}
  {{- end }}
{{- end }}
{{- range .Values.cloudcore.extraArgs }}
  {{- if regexMatch "^--watch-namespace([= ]|$)" . }}
    {{- fail "cloudcore.extraArgs cannot have --watch-namespace: set watchNamespaces, which also confines the account's rights" }}
  {{- else if regexMatch "^--image-registry([= ]|$)" . }}
    {{- fail "cloudcore.extraArgs cannot have --image-registry: set images.registries, which also gives cloudcore its cache" }}
  {{- end }}
{{- end }}
{{- with .Values.images }}
  {{- if and (not .registries) (or .sandboxImages (dig "ca" "secret" "" .)) }}
    {{- fail "images.sandboxImages and images.ca do nothing by themselves: set images.registries" }}
  {{- end }}
{{- end }}
{{- range .Values.cloudcore.extraEnv }}
  {{- if eq (toString .name) "CLOUDCORE_WATCH_NAMESPACE" }}
    {{- fail "cloudcore.extraEnv cannot have CLOUDCORE_WATCH_NAMESPACE: set watchNamespaces, which also confines the account's rights" }}
  {{- end }}
{{- end }}
{{- if and .Values.watchNamespaces .Values.pods.nodeNames }}
  {{- fail "with watchNamespaces cloudcore impersonates no node: remove pods.nodeNames" }}
{{- end }}
{{- range .Values.syncedKinds }}
  {{- if and .clusterScoped (not .apiGroup) (or (has "secrets" .resources) (has "configmaps" .resources)) }}
    {{- fail "syncedKinds: secrets and configmaps are namespaced, so list them in an entry without clusterScoped" }}
  {{- end }}
{{- end }}
{{- with include "kubetether.kubectl" . | fromYaml }}
  {{- if eq (int .port) 8443 }}
    {{- fail "kubectl.port cannot be 8443, which is cloudcore's HTTPS port" }}
  {{- end }}
  {{- if and .selfApprove (not .signer) }}
    {{- fail "kubectl.selfApprove needs kubectl.signer, such as kubernetes.io/kubelet-serving" }}
  {{- end }}
  {{- if hasPrefix "kubernetes.io/kube-apiserver-client" (.signer | default "") }}
    {{- fail "kubectl.signer must issue serving certificates, as kubernetes.io/kubelet-serving does" }}
  {{- end }}
  {{- if and (eq .service.type "LoadBalancer") (not .address) }}
    {{- fail "kubectl.service needs kubectl.address: reserve an IP address for the load balancer, and give it there" }}
  {{- end }}
{{- end }}
