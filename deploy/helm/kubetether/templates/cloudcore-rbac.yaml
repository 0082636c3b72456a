{{- /* The admission policies in cloudcore/install/admission narrow the writes that RBAC grants here. */ -}}

{{- $me := list . "cloudcore" }}
{{- $apps := include "kubetether.appsEnabled" . }}
{{- $kubectl := include "kubetether.kubectl" . | fromYaml }}
{{- $impersonates := and .Values.pods.enabled (not .Values.watchNamespaces) }}
{{- $namespacedRules := include "kubetether.namespacedRules" . }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [get, create, patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [reliablesyncs.kubeedge.io]
    resources: [objectsyncs, clusterobjectsyncs]
    verbs: [list, watch]
  - apiGroups: [reliablesyncs.kubeedge.io]
    resources: [clusterobjectsyncs]
    verbs: [create, delete]
  - apiGroups: [reliablesyncs.kubeedge.io]
    resources: [objectsyncs/status, clusterobjectsyncs/status]
    verbs: [patch]
  - apiGroups: [kubetether.io]
    resources: [syncpolicies, clustersyncpolicies]
    verbs: [list, watch]
  - apiGroups: [kubetether.io]
    resources: [syncpolicies/status, clustersyncpolicies/status]
    verbs: [patch]
  - apiGroups: [operations.kubeedge.io]
    resources: [imageprepulljobs]
    verbs: [list, watch]
  - apiGroups: [operations.kubeedge.io]
    resources: [imageprepulljobs/status]
    verbs: [get, patch]
  # For an EdgeMachine's finalizer, and the annotation that records its applied spec.
  - apiGroups: [kubetether.io]
    resources: [edgemachines]
    verbs: [get, list, watch, patch]
  - apiGroups: [kubetether.io]
    resources: [edgemachines/status]
    verbs: [patch]
  - apiGroups: [kubetether.io]
    resources: [pipelines]
    verbs: [list, watch]
  - apiGroups: [kubetether.io]
    resources: [tasks]
    verbs: [list, watch, create, patch]
  - apiGroups: [kubetether.io]
    resources: [pipelines/status]
    verbs: [get, patch]
  - apiGroups: [kubetether.io]
    resources: [tasks/status]
    verbs: [patch]
  - apiGroups: [kubetether.io]
    resources: [edgeapps, edgerollouts]
    verbs: [get, list, watch]
  - apiGroups: [kubetether.io]
    resources: [edgeapps/status, edgerollouts/status]
    verbs: [patch]
  {{- if $apps }}
  # The job that pulls an EdgeApp's next image.
  - apiGroups: [operations.kubeedge.io]
    resources: [imageprepulljobs]
    verbs: [create, delete]
  {{- end }}
  {{- if .Values.pods.enabled }}
  # In every namespace, so that a pod which is not served is told why.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # The cluster-scoped resources that are synced to a node with a kubelet.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [list, watch]
  # For the rights of pods with `kubetether.io/api: local`.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles, clusterrolebindings]
    verbs: [list, watch]
  {{- end }}
  {{- if $impersonates }}
  # cloudcore impersonates the node for a kubelet's writes. RBAC cannot limit users to a prefix, only to a list.
  - apiGroups: [""]
    resources: [groups]
    resourceNames: ["system:nodes"]
    verbs: [impersonate]
  {{- with .Values.pods.nodeNames }}
  - apiGroups: [""]
    resources: [users]
    resourceNames:
      {{- range . }}
      - {{ printf "system:node:%s" . | quote }}
      {{- end }}
    verbs: [impersonate]
  {{- else }}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [kubetether-impersonation]
    verbs: [get, patch, escalate]
  {{- end }}
  {{- end }}
  # For kubectl, `cloudcore logs` and the dashboard: to authenticate and authorize the caller.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  {{- if $kubectl.signer }}
  {{- $requests := list }}
  {{- range until 32 }}
  {{- $requests = append $requests (printf "kubetether-cloudcore-%d" .) }}
  {{- end }}
  # Each replica's request for the kubelet port's certificate. RBAC cannot limit a POST to names.
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [create]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    resourceNames: {{ toJson $requests }}
    verbs: [list, watch, delete]
  {{- if $kubectl.selfApprove }}
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    resourceNames: {{ toJson $requests }}
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [{{ quote $kubectl.signer }}]
    verbs: [approve]
  {{- end }}
  {{- end }}
  {{- range .Values.syncedKinds }}
  {{- if .clusterScoped }}
  {{- include "kubetether.syncRule" . | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- if not .Values.watchNamespaces }}
  {{- $namespacedRules | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
{{ include "kubetether.binding" (list . "ClusterRole" "cloudcore") }}
{{- if and $impersonates (not .Values.pods.nodeNames) }}
---
# cloudcore lists the edge nodes here. The manifest has no `rules`, so that an upgrade leaves them alone.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "kubetether.clusterMetadata" (list . "impersonation") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "kubetether.clusterMetadata" (list . "impersonation") | nindent 2 }}
{{ include "kubetether.binding" (list . "ClusterRole" "impersonation" "cloudcore") }}
{{- end }}
{{- if .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "kubetether.clusterMetadata" (list . "watched") | nindent 2 }}
rules: {{- $namespacedRules | nindent 2 }}
{{- end }}
{{- range .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: {{ quote . }}
  {{- include "kubetether.clusterMetadata" (list $ "watched") | nindent 2 }}
{{ include "kubetether.binding" (list $ "ClusterRole" "watched" "cloudcore") }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
rules:
  # The CA, the join tokens, the state of jobs and rollouts, the synced custom kinds, and the Secret of `cloudcore pause`.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, delete]
  # For `kubectl exec ... cloudcore ca rotate`.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kubetether-ca]
    verbs: [update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubetether-address]
    verbs: [get, create, patch]
  # The leader, shard and member (cloudcore-seat-N) Leases. RBAC cannot limit a POST or a list to names.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      - cloudcore
      {{- range until 32 }}
      - cloudcore-seat-{{ . }}
      - cloudcore-shard-{{ . }}
      {{- end }}
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
{{ include "kubetether.binding" (list . "Role" "cloudcore") }}
---
# The Node Leases, which carry each device's heartbeat and vitals.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-node-lease
  {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, watch, create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-node-lease
  {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
{{ include "kubetether.binding" (list . "Role" "cloudcore") }}
---
# The cluster's client CA, for callers who have a certificate and no token.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-system
  {{- include "kubetether.clusterMetadata" (list . "client-ca") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-system
  {{- include "kubetether.clusterMetadata" (list . "client-ca") | nindent 2 }}
{{ include "kubetether.binding" (list . "Role" "client-ca" "cloudcore") }}
---
# Every user may read cloudcore's address and CA certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "kubetether.metadata" (list . "address") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubetether-address]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "kubetether.metadata" (list . "address") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: kubetether-address}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated"}
