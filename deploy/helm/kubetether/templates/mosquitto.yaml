{{- if .Values.mosquitto.enabled }}
{{- $me := list . "mosquitto" }}
{{- $own := .Values.mosquitto }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
spec:
  # Mosquitto does not cluster: clients of two pods would not get each other's messages.
  replicas: 1
  selector:
    matchLabels: {{- include "kubetether.selector" "mosquitto" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kubetether.labels" $me | nindent 8 }}
      annotations:
        {{- merge (dict) ($own.podAnnotations | default dict) (dict "kubectl.kubernetes.io/default-container" "mosquitto") | toYaml | nindent 8 }}
    spec:
      {{- include "kubetether.pod" $me | nindent 6 }}
      # The ServiceAccount token can read the CA's key, so only the init container gets it, and the broker never does.
      automountServiceAccountToken: false
      initContainers:
        - name: configure
          {{- include "kubetether.container" (list . .Values.image $own.resources) | nindent 10 }}
          command: [cloudcore, broker-config]
          args:
            - --out=/mosquitto/config
            - --system-namespace={{ .Release.Namespace }}
            - {{ printf "--topic-prefix=%s" .Values.topicPrefix | quote }}
            {{- include "kubetether.hosts" (list . "mosquitto" (.Values.advertise.brokers | default list)) | trim | nindent 12 }}
          env:
            - name: CLOUDCORE_MEMORY_MIB
              valueFrom:
                resourceFieldRef: {containerName: mosquitto, resource: limits.memory, divisor: 1Mi}
          volumeMounts:
            - {name: config, mountPath: /mosquitto/config}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      containers:
        - name: mosquitto
          {{- include "kubetether.container" (list . $own.image $own.resources) | nindent 10 }}
          command: [/usr/sbin/mosquitto, -c, /mosquitto/config/mosquitto.conf]
          ports:
            - {name: mqtts, containerPort: 8883}
          startupProbe:
            tcpSocket: {port: mqtts}
            periodSeconds: 1
            failureThreshold: 60
          # The period is long, because Mosquitto logs each probe as a failed handshake.
          livenessProbe:
            tcpSocket: {port: mqtts}
            periodSeconds: 60
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /mosquitto/config, readOnly: true}
      volumes:
        - name: config
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 600}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
---
{{ include "kubetether.service" (list . "mosquitto" "mqtts") }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kubetether-ca]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
{{ include "kubetether.binding" (list . "Role" "mosquitto") }}
{{- end }}
