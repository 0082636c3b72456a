{{/* Not empty unless apps.enabled is false. `helm upgrade --reuse-values` from 0.1.0 gives no `apps` at all. */}}
{{- define "kubetether.appsEnabled" -}}
{{- if dig "enabled" true (.Values.apps | default dict) }}true{{ end }}
{{- end }}

{{/* Not empty if EdgeRollouts may stage DaemonSets. The values of 0.1.0 have no `rollouts` either. */}}
{{- define "kubetether.stagesDaemonSets" -}}
{{- if and .Values.pods.enabled (dig "daemonSets" true (.Values.rollouts | default dict)) }}true{{ end }}
{{- end }}

{{/* The rule for an entry of syncedKinds. */}}
{{- define "kubetether.syncRule" -}}
- apiGroups: [{{ quote .apiGroup }}]
  resources: {{ toJson .resources }}
  verbs: [get, list, watch]
{{- if .deviceStatus }}
- apiGroups: [{{ quote .apiGroup }}]
  resources:
    {{- range .resources }}
    - {{ printf "%s/status" . | quote }}
    {{- end }}
  verbs: [patch]
{{- end }}
{{- end }}

{{/* cloudcore's rights in each namespace that it serves. */}}
{{- define "kubetether.namespacedRules" -}}
- apiGroups: [reliablesyncs.kubeedge.io]
  resources: [objectsyncs]
  verbs: [create, delete]
# For `cloudcore logs`: to find the pod's node.
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
{{- if .Values.watchNamespaces }}
# To see that the namespace exists. A RoleBinding grants this for its own namespace only.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- end }}
{{- range .Values.syncedKinds }}
{{- if not .clusterScoped }}
{{ include "kubetether.syncRule" . }}
{{- end }}
{{- end }}
{{- if include "kubetether.appsEnabled" . }}
# An EdgeApp's children.
- apiGroups: [apps]
  resources: [deployments]
  verbs: [get, list, watch, create, patch]
- apiGroups: [""]
  resources: [services]
  verbs: [get, list, watch, create, patch]
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
{{- if include "kubetether.stagesDaemonSets" . }}
# The DaemonSets of an EdgeRollout, whose template a rollback restores.
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [get, list, watch, patch]
- apiGroups: [apps]
  resources: [controllerrevisions]
  verbs: [list]
# To replace a DaemonSet's pod that fits on no node, which no node may delete.
- apiGroups: [""]
  resources: [pods]
  verbs: [delete]
{{- end }}
{{- if .Values.pods.enabled }}
# The resources that are synced to a node with a kubelet.
- apiGroups: [""]
  resources: [configmaps, secrets, persistentvolumeclaims, services]
  verbs: [get, list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
# For the rights of pods with `kubetether.io/api: local`.
- apiGroups: [rbac.authorization.k8s.io]
  resources: [roles, rolebindings]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [serviceaccounts]
  verbs: [list, watch]
# To add the tolerations that prevent eviction.
- apiGroups: [""]
  resources: [pods]
  verbs: [patch]
{{- if .Values.watchNamespaces }}
# A kubelet's writes. A node's identity could read the Secrets of any pod bound to it, so it is not impersonated.
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [pods]
  verbs: [delete]
- apiGroups: [""]
  resources: [serviceaccounts/token]
  verbs: [create]
{{- end }}
{{- end }}
{{- end }}
