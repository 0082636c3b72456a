# For an EdgeRollout, cloudcore replaces pods and restores a DaemonSet's template with its own rights. This policy
# stops an author from having it do what the author may not.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rollout-authors.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [kubetether.io]
        apiVersions: ["*"]
        resources: [edgerollouts]
        operations: [CREATE, UPDATE]
  matchConditions:
    # A request can take the nodes to any revision in the history. Removing one asks for nothing.
    - name: spec-or-request-is-new
      expression: >-
        oldObject == null || object.?spec != oldObject.?spec
        || (object.metadata.?annotations[?'kubetether.io/request'].hasValue()
          && object.metadata.?annotations[?'kubetether.io/request'] != oldObject.metadata.?annotations[?'kubetether.io/request'])
  variables:
    - name: stagesDaemonSets
      expression: >-
        dyn(object).spec.resources.exists(entry,
          entry.apiVersion.startsWith('apps/') && entry.kind.lowerAscii() in ['daemonset', 'daemonsets', 'ds'])
  validations:
    - expression: >-
        !variables.stagesDaemonSets
        || authorizer.group('apps').resource('daemonsets').namespace(request.namespace).check('patch').allowed()
      reason: Forbidden
      messageExpression: >-
        'a rollback would change a DaemonSet, which you may not: you need `patch` on daemonsets in the namespace '
        + request.namespace
    - expression: >-
        !(variables.stagesDaemonSets || dyn(object).spec.?restartPods.orValue(false))
        || authorizer.group('').resource('pods').namespace(request.namespace).check('delete').allowed()
      reason: Forbidden
      messageExpression: >-
        (variables.stagesDaemonSets ? 'staging a DaemonSet' : 'restartPods')
        + ' would replace pods, which you may not: you need `delete` on pods in the namespace ' + request.namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rollout-authors.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: rollout-authors.kubetether.io
  validationActions: [Deny]
