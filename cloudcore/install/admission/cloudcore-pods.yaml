# The chart's account patches pods to set their tolerations, and deletes a DaemonSet's unscheduled pods for an
# EdgeRollout. With `watchNamespaces` it also writes their status, ends their deletion, replaces them for an EdgeRollout
# and requests their tokens, which it otherwise does as their node. A write to the status can change a pod's metadata too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cloudcore-pods.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [pods, pods/status]
        operations: [UPDATE, DELETE]
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [serviceaccounts/token]
        operations: [CREATE]
  matchConditions:
    - name: is-cloudcore
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:kubetether-cloudcore$')
  variables:
    - name: isOrdinaryNamespace
      expression: >-
        !request.namespace.startsWith('kube-') && request.namespace != request.userInfo.username.split(':')[2]
  validations:
    - expression: >-
        request.operation != 'UPDATE' || (
          [object, oldObject].all(pod, dyn(pod).spec.all(field,
            field == 'tolerations' || dyn(object).spec[?field] == dyn(oldObject).spec[?field]))
          && ['labels', 'annotations', 'ownerReferences', 'finalizers'].all(field,
            dyn(object).metadata[?field] == dyn(oldObject).metadata[?field]))
      reason: Forbidden
      message: cloudcore may change only the tolerations of a pod
    # A policy cannot look up a pod's Node, but RBAC has the list of edge nodes, unless nothing is impersonated.
    - expression: >-
        request.operation == 'CREATE' || (request.operation == 'DELETE' && !has(dyn(oldObject).spec.nodeName))
        || !authorizer.group('').resource('groups').name('system:nodes').check('impersonate').allowed()
        || authorizer.group('').resource('users').name('system:node:' + dyn(oldObject).spec.?nodeName.orValue(''))
          .check('impersonate').allowed()
      reason: Forbidden
      message: cloudcore may change only the pods of the edge nodes that it may impersonate
    # A Node owns the mirror of a static pod.
    - expression: >-
        request.operation != 'DELETE' || has(dyn(oldObject).metadata.deletionTimestamp) || (
          variables.isOrdinaryNamespace
          && dyn(oldObject).metadata.?ownerReferences.orValue([]).exists(owner,
            owner.?controller.orValue(false)
            && (has(dyn(oldObject).spec.nodeName) ? owner.kind != 'Node' : owner.kind == 'DaemonSet')))
      reason: Forbidden
      message: >-
        cloudcore may delete only a pod that is being deleted already, or outside its own or a kube-* namespace a bound
        one that has a controller, or a DaemonSet's
    - expression: >-
        request.operation != 'CREATE' || (
          dyn(object).spec.?boundObjectRef.?kind.orValue('') == 'Pod' && variables.isOrdinaryNamespace)
      reason: Forbidden
      message: cloudcore may request only tokens that are bound to a pod, and none in its own or a kube-* namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cloudcore-pods.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: cloudcore-pods.kubetether.io
  validationActions: [Deny]
