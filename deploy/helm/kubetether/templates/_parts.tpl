{{/*
Names do not depend on the release. Two cloudcores would undo each other's work, and with fixed names Helm
refuses a second release in the same cluster.

A template that takes a list gets the root context first.
*/}}

{{- define "kubetether.selector" -}}
app.kubernetes.io/name: kubetether
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "kubetether.labels" -}}
{{- $root := first . -}}
{{ include "kubetether.selector" (last .) }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "kubetether.clusterMetadata" -}}
name: kubetether-{{ last . }}
labels: {{- include "kubetether.labels" . | nindent 2 }}
{{- end }}

{{- define "kubetether.metadata" -}}
namespace: {{ (first .).Release.Namespace | quote }}
{{ include "kubetether.clusterMetadata" . }}
{{- end }}

{{/* The body of a binding: root, Role or ClusterRole, the role's name, and the account's if it differs. */}}
{{- define "kubetether.binding" -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 1 }}, name: kubetether-{{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: kubetether-{{ last . }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}

{{/*
The user's affinity, narrowed to Nodes that are not edges: a device is never sent a pod of this namespace.
A Node needs to match only one term, so each term gets the requirement.
*/}}
{{- define "kubetether.affinity" -}}
{{- $affinity := deepCopy (.affinity | default dict) -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $required := $nodes.requiredDuringSchedulingIgnoredDuringExecution | default dict -}}
{{- $terms := $required.nodeSelectorTerms | default (list dict) -}}
{{- $noEdge := dict "key" "node-role.kubernetes.io/edge" "operator" "DoesNotExist" -}}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (append (.matchExpressions | default list) $noEdge) }}
{{- end }}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- toYaml (set $affinity "nodeAffinity" $nodes) }}
{{- end }}

{{- define "kubetether.pod" -}}
{{- $values := (first .).Values -}}
serviceAccountName: kubetether-{{ last . }}
# The environment variables of a Service could be mistaken for CLOUDCORE_* settings.
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
affinity: {{- include "kubetether.affinity" $values | nindent 2 }}
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $values $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every container has: root, image, resources. */}}
{{- define "kubetether.container" -}}
{{- $image := index . 1 -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources: {{- toYaml (last . | default dict) | nindent 2 }}
{{- end }}

{{/*
The `kubectl` values as YAML, or nothing if it is off. `helm upgrade --reuse-values` from 0.1.0 gives only those
that the command sets, so the defaults stand here too.
*/}}
{{- define "kubetether.kubectl" -}}
{{- $given := .Values.kubectl | default dict -}}
{{- if and .Values.pods.enabled (dig "enabled" true $given) }}
{{- toYaml (merge (deepCopy $given) (dict "port" 10250 "service" (dict "type" "ClusterIP"))) }}
{{- end }}
{{- end }}

{{/*
The `images` values as YAML with their defaults, as for `kubectl`, or nothing if no registry is listed. The kubelet
evicts a pod that overfills an emptyDir, so `volumeSize` leaves room for the file system's own blocks.
*/}}
{{- define "kubetether.images" -}}
{{- $given := .Values.images | default dict -}}
{{- if $given.registries }}
{{- $images := merge (deepCopy $given) (dict "cacheSize" "10Gi" "ca" (dict "key" "ca.crt")) }}
{{- $unit := get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "[MGT]i" $images.cacheSize) }}
{{- $mebibytes := mul (atoi (regexFind "[0-9]+" $images.cacheSize)) $unit }}
{{- toYaml (set $images "volumeSize" (printf "%dMi" (add $mebibytes (div $mebibytes 10) 1))) }}
{{- end }}
{{- end }}

{{/* A Service: root, component, port name. */}}
{{- define "kubetether.service" -}}
{{- $component := index . 1 -}}
{{- $service := (get (first .).Values $component).service -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "kubetether.metadata" (list (first .) $component) | nindent 2 }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  {{- with $service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector: {{- include "kubetether.selector" $component | nindent 4 }}
  ports:
    - name: {{ last . }}
      port: {{ $service.port }}
      targetPort: {{ last . }}
      {{- if and $service.nodePort (ne $service.type "ClusterIP") }}
      nodePort: {{ $service.nodePort }}
      {{- end }}
{{- end }}

{{/* The --host flags of a certificate: root, component, advertised URLs. */}}
{{- define "kubetether.hosts" -}}
{{- $root := first . -}}
{{- $names := list (printf "kubetether-%s.%s.svc" (index . 1) $root.Release.Namespace) -}}
{{- range compact (last .) }}
{{- $names = append $names (urlParse .).hostname }}
{{- end }}
{{- range concat $names ($root.Values.certificateNames | default list) | uniq }}
- {{ printf "--host=%s" . | quote }}
{{- end }}
{{- end }}
