{{- $me := list . "cloudcore" }}
{{- $own := .Values.cloudcore }}
{{- $secret := .Values.broker.secret }}
{{- $kubectl := include "kubetether.kubectl" . | fromYaml }}
{{- $images := include "kubetether.images" . | fromYaml }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels: {{- include "kubetether.selector" "cloudcore" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kubetether.labels" $me | nindent 8 }}
      {{- with $own.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "kubetether.pod" $me | nindent 6 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kubetether.selector" "cloudcore" | nindent 14 }}
      containers:
        - name: cloudcore
          {{- include "kubetether.container" (list . .Values.image $own.resources) | nindent 10 }}
          command: [cloudcore, run]
          args:
            - "--listen=[::]:8443"
            - --log-level={{ $own.logLevel }}
            - --log-format={{ $own.logFormat }}
            - --certificate-lifetime={{ $own.certificateLifetime }}
            - {{ printf "--topic-prefix=%s" .Values.topicPrefix | quote }}
            {{- include "kubetether.hosts" (list . "cloudcore" (list .Values.advertise.join)) | trim | nindent 12 }}
            {{- with .Values.advertise.join }}
            - {{ printf "--advertise-url=%s" . | quote }}
            {{- end }}
            - --advertise-url=https://kubetether-cloudcore.{{ .Release.Namespace }}.svc:{{ $own.service.port }}
            {{- if .Values.mosquitto.enabled }}
            - --broker=mqtts://kubetether-mosquitto.{{ .Release.Namespace }}.svc:{{ .Values.mosquitto.service.port }}
            {{- end }}
            {{- range .Values.broker.urls }}
            - {{ printf "--broker=%s" . | quote }}
            {{- end }}
            {{- range .Values.advertise.brokers }}
            - {{ printf "--advertise-broker=%s" . | quote }}
            {{- end }}
            {{- with .Values.broker.username }}
            - {{ printf "--broker-username=%s" . | quote }}
            {{- end }}
            {{- range $field, $flag := dict "password" "password-file" "ca" "ca" "cert" "cert" "key" "key" }}
            {{- with get $secret $field }}
            - --broker-{{ $flag }}=/etc/kubetether/broker/{{ . }}
            {{- end }}
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - --watch-namespace={{ . }}
            {{- end }}
            {{- with $kubectl }}
            - "--kubelet-listen=[::]:{{ .port }}"
            {{- with .address }}
            - {{ printf "--kubelet-address=%s" . | quote }}
            {{- end }}
            {{- with .idleTimeout }}
            - --kubelet-idle-timeout={{ . }}
            {{- end }}
            {{- with .signer }}
            - --kubelet-signer={{ . }}
            {{- end }}
            {{- if .selfApprove }}
            - --kubelet-self-approve
            {{- end }}
            {{- end }}
            {{- with $images }}
            - --cache-dir=/var/cache/kubetether
            - --cache-size={{ .cacheSize }}
            {{- range .registries }}
            - {{ printf "--image-registry=%s" . | quote }}
            {{- end }}
            {{- range .sandboxImages }}
            - {{ printf "--sandbox-image=%s" . | quote }}
            {{- end }}
            {{- if .ca.secret }}
            - --image-registry-ca=/etc/kubetether/registries/ca.crt
            {{- end }}
            {{- end }}
            {{- range $own.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # A variable and not a flag, so that it also applies to `kubectl exec ... cloudcore token`.
            - {name: CLOUDCORE_SYSTEM_NAMESPACE, value: {{ .Release.Namespace | quote }}}
            {{- with $own.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: https, containerPort: 8443}
            {{- with $kubectl }}
            - {name: kubelet, containerPort: {{ .port }}}
            {{- end }}
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $secret.name }}
            - {name: broker, mountPath: /etc/kubetether/broker, readOnly: true}
            {{- end }}
            {{- with $images }}
            - {name: cache, mountPath: /var/cache/kubetether}
            {{- if .ca.secret }}
            - {name: registries, mountPath: /etc/kubetether/registries, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- with $secret.name }}
        - name: broker
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- with $images }}
        - name: cache
          emptyDir: {sizeLimit: {{ .volumeSize }}}
        {{- if .ca.secret }}
        - name: registries
          secret:
            secretName: {{ quote .ca.secret }}
            items: [{key: {{ quote .ca.key }}, path: ca.crt}]
        {{- end }}
        {{- end }}
---
{{ include "kubetether.service" (list . "cloudcore" "https") }}
{{- if $kubectl.address }}
---
# Apart from kubetether-cloudcore, which is often open to the internet.
apiVersion: v1
kind: Service
metadata:
  {{- include "kubetether.metadata" (list . "kubelet") | nindent 2 }}
  {{- with $kubectl.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $kubectl.service.type }}
  ipFamilies: [{{ ternary "IPv6" "IPv4" (contains ":" $kubectl.address) }}]
  {{- if eq $kubectl.service.type "ClusterIP" }}
  clusterIP: {{ quote $kubectl.address }}
  {{- end }}
  selector: {{- include "kubetether.selector" "cloudcore" | nindent 4 }}
  ports:
    - {name: kubelet, port: {{ $kubectl.port }}, targetPort: kubelet}
{{- end }}
{{- if $own.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
spec:
  maxUnavailable: {{ $own.disruptionBudget.maxUnavailable }}
  # A broker that is down makes cloudcore unready, which must not block a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kubetether.selector" "cloudcore" | nindent 6 }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  namespace: {{ .Release.Namespace | quote }}
  name: kubetether-cloudcore
  labels:
    {{- merge (dict) (.Values.serviceMonitor.labels | default dict) (include "kubetether.labels" $me | fromYaml) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kubetether.selector" "cloudcore" | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      tlsConfig:
        serverName: cloudcore.kubetether.internal
        ca:
          secret: {name: kubetether-ca, key: bundle.crt}
{{- end }}
