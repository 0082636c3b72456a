# The chart lets cloudcore write the ClusterRole kubetether-impersonation, with `escalate`. These policies keep
# that role to the impersonation of edge nodes.
#
# The cloudcore-*.yaml policies match the chart's account in any namespace, so that `cloudcore install` with
# another --system-namespace does not lift them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cloudcore-impersonation.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: ["*"]
        resources: [clusterroles]
        resourceNames: [kubetether-impersonation]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: is-cloudcore
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:kubetether-cloudcore$')
  validations:
    # A rule without resourceNames covers every user.
    - expression: >-
        object.?rules.orValue(null) == null || object.rules.all(rule,
          rule.verbs == ['impersonate'] && rule.?apiGroups.orValue([]) == [''] && rule.?resources.orValue([]) == ['users']
          && size(rule.?resourceNames.orValue([])) > 0
          && rule.resourceNames.all(name, name.startsWith('system:node:')))
      reason: Forbidden
      message: cloudcore may grant itself only `impersonate` on listed users named system:node:NAME
    # A label could aggregate the rules into a role of other users.
    - expression: >-
        !has(object.aggregationRule) && ['labels', 'annotations', 'ownerReferences', 'finalizers'].all(field,
          dyn(object.metadata)[?field] == dyn(oldObject.metadata)[?field])
      reason: Forbidden
      message: cloudcore may change only the rules of this role
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cloudcore-impersonation.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: cloudcore-impersonation.kubetether.io
  validationActions: [Deny]
---
# The API server evaluates this once for each Node that a binding selects. The test is a match condition, because
# the server converts the whole role again for each later stage of an evaluation.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cloudcore-workers.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: v1, kind: Node}
  matchConstraints:
    resourceRules:
      - apiGroups: [rbac.authorization.k8s.io]
        apiVersions: ["*"]
        resources: [clusterroles]
        resourceNames: [kubetether-impersonation]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: is-cloudcore
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:kubetether-cloudcore$')
    - name: lists-a-node-that-is-no-edge
      expression: >-
        !params.metadata.?annotations[?'kubetether.io/key-fingerprint'].hasValue()
        && object.?rules.orValue(null) != null
        && object.rules.exists(rule, ('system:node:' + params.metadata.name) in rule.?resourceNames.orValue([]))
  validations:
    - expression: "false"
      reason: Forbidden
      messageExpression: "'cloudcore may not impersonate ' + params.metadata.name + ', which is not an edge Node'"
---
# The two bindings skip the Nodes that have both labels of a joined device, so the cost does not follow the fleet.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cloudcore-workers.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: cloudcore-workers.kubetether.io
  validationActions: [Deny]
  paramRef:
    parameterNotFoundAction: Allow
    selector:
      matchExpressions:
        - {key: node-role.kubernetes.io/edge, operator: DoesNotExist}
---
# Others use the edge role too, such as KubeEdge, and administrators for their ingress nodes.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cloudcore-other-edges.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: cloudcore-workers.kubetether.io
  validationActions: [Deny]
  paramRef:
    parameterNotFoundAction: Allow
    selector:
      matchExpressions:
        - {key: node-role.kubernetes.io/edge, operator: Exists}
        - {key: node.kubernetes.io/exclude-disruption, operator: DoesNotExist}
