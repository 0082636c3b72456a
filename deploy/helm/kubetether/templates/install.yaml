{{- /*
The chart holds no CRD, admission policy or CA: this Job makes them from the image. So they have one source,
Helm never deletes them, and KubeEdge's CRDs are left alone even under `helm template`, which cannot see the cluster.
*/ -}}

{{- define "kubetether.hook" -}}
annotations:
  helm.sh/hook: pre-install,pre-upgrade,pre-rollback
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- define "kubetether.installPod" -}}
{{- $me := list . "install" -}}
metadata:
  labels: {{- include "kubetether.labels" $me | nindent 4 }}
spec:
  {{- include "kubetether.pod" $me | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: install
      {{- include "kubetether.container" (list . .Values.image .Values.installJob.resources) | nindent 6 }}
      command: [cloudcore, install, --system-namespace={{ .Release.Namespace }}]
{{- end }}

{{- if .Values.installJob.enabled }}
{{- $me := list . "install" }}
{{- $pod := include "kubetether.installPod" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kubetether.metadata" $me | nindent 2 }}
  {{- include "kubetether.hook" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
  {{- include "kubetether.hook" 0 | nindent 2 }}
rules:
  # A server-side apply names the object that it creates, so even `create` is limited to these names.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, create, patch]
    resourceNames:
      - clusterobjectsyncs.reliablesyncs.kubeedge.io
      - clustersyncpolicies.kubetether.io
      - edgeapps.kubetether.io
      - edgemachines.kubetether.io
      - edgerollouts.kubetether.io
      - imageprepulljobs.operations.kubeedge.io
      - objectsyncs.reliablesyncs.kubeedge.io
      - pipelines.kubetether.io
      - syncpolicies.kubetether.io
      - tasks.kubetether.io
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [get, create, patch]
    resourceNames:
      - cloudcore-apps.kubetether.io
      - cloudcore-certificates.kubetether.io
      - cloudcore-daemonsets.kubetether.io
      - cloudcore-impersonation.kubetether.io
      - cloudcore-nodes.kubetether.io
      - cloudcore-other-edges.kubetether.io
      - cloudcore-pods.kubetether.io
      - cloudcore-secrets.kubetether.io
      - cloudcore-workers.kubetether.io
      - impersonated-nodes.kubetether.io
      - node-annotations.kubetether.io
      - rollout-authors.kubetether.io
      - secret-readers.kubetether.io
      - status-writers.kubetether.io
  # Lets the command refuse to create a new CA while devices depend on a lost one. The API server also
  # asks for `get` from whoever installs a policy that reads Nodes.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
  {{- include "kubetether.hook" 1 | nindent 2 }}
{{ include "kubetether.binding" (list . "ClusterRole" "install") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "kubetether.metadata" $me | nindent 2 }}
  {{- include "kubetether.hook" 0 | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kubetether-ca]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "kubetether.metadata" $me | nindent 2 }}
  {{- include "kubetether.hook" 1 | nindent 2 }}
{{ include "kubetether.binding" (list . "Role" "install") }}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ .Release.Namespace | quote }}
  # A Job's pod cannot be changed, so `kubectl apply` needs a new Job name for each change.
  name: kubetether-install-{{ sha256sum $pod | trunc 8 }}
  labels: {{- include "kubetether.labels" $me | nindent 4 }}
  {{- include "kubetether.hook" 2 | nindent 2 }}
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 3600
  template: {{- $pod | nindent 4 }}
{{- end }}
