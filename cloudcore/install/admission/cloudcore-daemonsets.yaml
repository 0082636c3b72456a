# The chart's account patches a DaemonSet to restore its template when an EdgeRollout is rolled back. Whoever may write
# any template can run a privileged pod on every worker. A policy cannot ask whether some ControllerRevision has the
# template, so this one refuses the templates that lead beyond the edge nodes, which cloudcore controls anyway.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cloudcore-daemonsets.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [apps]
        apiVersions: ["*"]
        resources: [daemonsets]
        operations: [UPDATE]
  matchConditions:
    - name: is-cloudcore
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:kubetether-cloudcore$')
  variables:
    - name: pod
      expression: dyn(object).spec.template.spec
    - name: oldPod
      expression: dyn(oldObject).spec.template.spec
    - name: containers
      expression: dyn(variables.pod.containers + variables.pod.?initContainers.orValue([]))
    # Of the new template, and of the old one. A node needs to match only one of the terms.
    - name: selectsEdges
      expression: >-
        [variables.pod, variables.oldPod].map(pod, !has(pod.nodeName) && (
          pod.?nodeSelector[?'node-role.kubernetes.io/edge'].hasValue()
          || pod.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution.?nodeSelectorTerms
            .orValue([{}]).all(term, term.?matchExpressions.orValue([]).exists(match,
              match.key == 'node-role.kubernetes.io/edge' && match.operator in ['Exists', 'In']))))
    - name: account
      expression: variables.pod.?serviceAccountName.orValue('default')
  validations:
    - expression: >-
        !request.namespace.startsWith('kube-') && request.namespace != request.userInfo.username.split(':')[2]
      reason: Forbidden
      message: cloudcore may change no DaemonSet in its own or a kube-* namespace
    - expression: dyn(oldObject).spec.updateStrategy.type == 'OnDelete'
      reason: Forbidden
      message: cloudcore may change only a DaemonSet with the update strategy OnDelete
    # The API server counts the templates in that annotation.
    - expression: >-
        [object, oldObject].all(set,
          dyn(set).spec.all(field, field == 'template' || dyn(object).spec[?field] == dyn(oldObject).spec[?field])
          && set.metadata.?annotations.orValue({}).all(key, key == 'deprecated.daemonset.template.generation'
            || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
        && ['labels', 'ownerReferences', 'finalizers'].all(field,
          dyn(object).metadata[?field] == dyn(oldObject).metadata[?field])
      reason: Forbidden
      message: cloudcore may change only the template of a DaemonSet
    - expression: >-
        variables.account == 'default' || variables.account == variables.oldPod.?serviceAccountName.orValue('default')
      reason: Forbidden
      message: cloudcore may not give a DaemonSet another ServiceAccount, so use `kubectl rollout undo`
    - expression: variables.account == 'default' || (variables.selectsEdges[0] && variables.selectsEdges[1])
      reason: Forbidden
      message: >-
        cloudcore may change a DaemonSet that has a ServiceAccount only if both templates select the label
        node-role.kubernetes.io/edge, so use `kubectl rollout undo`
    - expression: >-
        variables.selectsEdges[0] || (
          ['hostIPC', 'hostNetwork', 'hostPID'].all(field, !variables.pod[?field].orValue(false))
          && !has(variables.pod.resourceClaims)
          && variables.pod.?volumes.orValue([]).all(volume,
            volume.all(field, field in ['configMap', 'downwardAPI', 'emptyDir', 'name', 'projected', 'secret']))
          && variables.containers.all(container, container.?ports.orValue([]).all(port, !has(port.hostPort)))
          && dyn(object).spec.template.metadata.?annotations.orValue({}).all(key,
            !key.startsWith('container.apparmor.security.beta.kubernetes.io/'))
          && ([variables.pod] + variables.containers).all(part,
            part.?securityContext.orValue({}).all(field, field in [
              'allowPrivilegeEscalation', 'capabilities', 'fsGroup', 'fsGroupChangePolicy', 'privileged',
              'readOnlyRootFilesystem', 'runAsGroup', 'runAsNonRoot', 'runAsUser', 'seccompProfile', 'supplementalGroups'])
            && !part.?securityContext.?privileged.orValue(false)
            && part.?securityContext.?seccompProfile.?type.orValue('') != 'Unconfined'
            && part.?securityContext.?capabilities.?add.orValue([]).all(name, name == 'NET_BIND_SERVICE')))
      reason: Forbidden
      message: >-
        cloudcore may write a template with host access, added privileges or storage only if it selects the label
        node-role.kubernetes.io/edge, so use `kubectl rollout undo`
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cloudcore-daemonsets.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: cloudcore-daemonsets.kubetether.io
  validationActions: [Deny]
